#include "server/analysis/graph/passes.h"

#include <random>

#include <catch2/catch.hpp>
#include <fmt/format.h>

#include "tests/support/trace_builder.h"

namespace shardlens::graph {
namespace {

using testing::TraceBuilder;
using Kind = CollectiveKind;

Graph local_graph(const TraceBuilder& run, Pass pass = Pass::kNone) {
  Graph graph = build_graph(run.build(), Level::kLocal, Part::kJoint);
  apply(pass, graph);
  return graph;
}

/// "all_gather*2 wait mm", with the size of each bucket.
std::string order_of(const Graph& graph) {
  std::vector<std::string> words;
  for (const Node& node : graph.nodes) {
    const Call& call = graph.call_of(node);
    if (node.collectives.size() > 1) {
      words.push_back(fmt::format("{}*{}", spell(call.collective->kind), node.collectives.size()));
    } else if (call.collective) {
      words.emplace_back(spell(call.collective->kind));
    } else {
      words.push_back(call.kind == Call::Kind::kWait ? "wait" : call.name);
    }
  }
  return fmt::format("{}", fmt::join(words, " "));
}

/// Layers that each gather a weight and multiply by it.
struct Gathers : TraceBuilder {
  Id dp = group(mesh({{"dp", 2}}));
  Id x = tensor("f32[4]");

  void layer(std::string_view shard = "f32[2]", std::string_view full = "f32[4]") {
    x = op("mm", {x, collective(Kind::kAllGather, dp, tensor(shard), full)}, "f32[4]");
  }
};

TEST_CASE_METHOD(Gathers, "independent gathers are bucketed at the first") {
  layer();
  layer();
  layer();
  const Graph after = local_graph(*this, Pass::kBucket);
  CHECK(order_of(after) == "all_gather*3 wait mm wait mm wait mm");
  CHECK(measure_communication(local_graph(*this)).calls == 3);
  CHECK(measure_communication(after).calls == 1);
  CHECK(measure_communication(after).largest_call == 48);
}

TEST_CASE_METHOD(Gathers, "a bucket does not outgrow its limit") {
  for (int index = 0; index < 3; ++index) {
    layer("f32[8388608]", "f32[16777216]");
  }
  CHECK(order_of(local_graph(*this, Pass::kBucket)) ==
        "all_gather*2 wait mm wait mm all_gather wait mm");
}

TEST_CASE_METHOD(Gathers, "reductions are bucketed at the last, unless one needs the other") {
  const Id first = collective(Kind::kAllReduce, dp, x, "f32[4]");
  collective(Kind::kAllReduce, dp, op("sin", {x}, "f32[4]"), "f32[4]");
  collective(Kind::kAllReduce, dp, op("cos", {first}, "f32[4]"), "f32[4]");
  CHECK(order_of(local_graph(*this, Pass::kBucket)) ==
        "sin all_reduce*2 wait wait cos all_reduce wait");
}

TEST_CASE_METHOD(Gathers, "a prefetch runs one layer ahead") {
  layer();
  layer();
  layer();
  const Graph after = local_graph(*this, Pass::kPrefetch);
  CHECK(order_of(after) == "all_gather wait all_gather mm wait all_gather mm wait mm");
  CHECK(measure_communication(local_graph(*this)).overlapped == 0);
  CHECK(measure_communication(after).overlapped == 2);
}

TEST_CASE_METHOD(Gathers, "nothing moves past a send or a read by Python") {
  layer();
  if (GENERATE(true, false)) {
    collective(Kind::kSend, dp, x, "f32[4]");
  } else {
    add_op({.name = "item", .kind = Call::Kind::kRead}, {x}, {});
  }
  layer();
  const Graph after = local_graph(*this, GENERATE(Pass::kBucket, Pass::kPrefetch));
  const std::string order = order_of(after);
  CHECK(order.rfind("all_gather") > std::min(order.find("send"), order.find("item")));
  CHECK(measure_communication(after).calls == measure_communication(local_graph(*this)).calls);
}

TEST_CASE_METHOD(Gathers, "a gather stays after a write to its input") {
  const Id shard = tensor("f32[2]");
  layer();
  in_place("add_", {alias(shard, "f32[1]"), x});
  op("mm", {x, collective(Kind::kAllGather, dp, shard, "f32[4]")}, "f32[4]");
  CHECK(order_of(local_graph(*this, GENERATE(Pass::kBucket, Pass::kPrefetch))) ==
        "all_gather wait mm add_ all_gather wait mm");
}

/// The same program on every rank of a (2, 2) mesh, with shards whose size differs by rank.
TraceBuilder random_program(unsigned seed, int rank) {
  std::mt19937 random(seed);
  TraceBuilder run(rank, 4);
  const Id mesh = run.mesh({{"dp", 2}, {"tp", 2}});
  const std::string shard = fmt::format("f32[{}]", rank + 1);
  std::vector<Id> values{run.tensor(shard), run.tensor(shard)};
  const auto any = [&] { return values[random() % values.size()]; };
  for (int step = 0; step < 40; ++step) {
    const Id group = run.group(mesh, static_cast<int>(random() % 2));
    const Id operand = random() % 3 == 0 ? run.tensor(shard) : any();
    const auto choice = random() % 6;
    if (choice < 3) {
      const std::array kinds{Kind::kAllGather, Kind::kAllReduce, Kind::kReduceScatter};
      values.push_back(run.collective(kinds.at(choice), group, operand, "f32[8]"));
    } else if (choice == 3) {
      run.in_place("add_", {operand, any()});
    } else if (choice == 4) {
      values.push_back(run.op("view", {operand}, "f32[1, 1]", Call::Kind::kView));
    } else {
      values.push_back(run.op("mm", {operand, any()}, shard));
    }
  }
  for (const Id value : values) {
    run.role(value, Role::Kind::kOutput, "output");
  }
  return run;
}

/// Runs the graph on symbols. Returns for each op what its inputs' memory held when it ran.
std::map<Id, std::string> execute(const Graph& graph) {
  const Trace& trace = *graph.trace;
  std::map<Id, std::string> seen;
  std::map<Id, Id> last_change;  // By storage, an op.
  for (const Node& node : graph.nodes) {
    const std::vector<Id> ops = node.collectives.empty() ? std::vector{node.op} : node.collectives;
    for (const Id op : ops) {
      for (const Id input : trace.inputs(trace.ops[op])) {
        const auto change = last_change.find(trace.values[input].storage);
        seen[op] += fmt::format("{} ", change == last_change.end() ? kNone : change->second);
      }
    }
    for (const Id op : ops) {
      if (trace.calls[trace.ops[op].call].kind != Call::Kind::kView) {
        last_change[trace.values[trace.outputs(trace.ops[op])[0]].storage] = op;
      }
    }
  }
  return seen;
}

TEST_CASE("the passes keep what each op reads, and the order of collectives on every rank") {
  const Pass pass = GENERATE(Pass::kBucket, Pass::kPrefetch);
  int changed = 0;
  for (unsigned seed = 0; seed < 60; ++seed) {
    CAPTURE(seed);
    const TraceBuilder first = random_program(seed, 0);
    const Graph before = local_graph(first);
    const Graph after = local_graph(first, pass);
    CHECK(execute(after) == execute(before));
    for (const int rank : {1, 2}) {
      CHECK(same_collective_order(after, local_graph(random_program(seed, rank), pass)));
    }
    changed += order_of(after) != order_of(before) ? 1 : 0;
  }
  CHECK(changed > 50);
}

TEST_CASE("ranks whose collectives differ do not have the same order") {
  CHECK_FALSE(
      same_collective_order(local_graph(random_program(1, 0)), local_graph(random_program(2, 1))));
}

}  // namespace
}  // namespace shardlens::graph
