#include <catch2/catch.hpp>
#include <nlohmann/json.hpp>

#include "tests/server/features/graph/stack.h"

namespace shardlens {
namespace {

using Catch::Matchers::Contains;
using testing::Stack;
using namespace std::string_literals;

/// A recorded step, and an export of the same.
struct BothSources {
  BothSources() {
    recorded.add_layers(1);
    recorded.step();
    exported.fact("graph", {{"role", "joint"s}});
    exported.add_layers(1);
  }

  void succeed(bool backward, bool whole) {
    backward ? exported.step() : exported.forward(exported.layers[0]);
    exported.fact(
        "exported",
        {{"path", "aot"s}, {"subject", "Model"s}, {"backward", backward}, {"whole", whole}});
  }

  void fail(const std::string& path) {
    exported.at("x @ self.weight");
    exported.fact("export_failure", {{"path", path}, {"message", "no way"s}, {"help", "try"s}});
  }

  [[nodiscard]] GraphView view(GraphSource source = GraphSource::kAuto) const {
    Capture capture = recorded.capture();
    capture.exported = exported.build();
    return view_graph(capture, {.source = source});
  }

  Stack recorded;
  Stack exported;
};

TEST_CASE_METHOD(BothSources, "the header names the path, and why the earlier one failed") {
  fail("dynamo");
  succeed(true, true);
  CHECK_THAT(print_graph(view()).text(),
             Contains("# source: Model exported by path aot (AOT joint export alone)\n"
                      "#   path dynamo failed (model.py:2): no way\n"));
  CHECK(view(GraphSource::kRecorded).path == "recorded");
}

TEST_CASE_METHOD(BothSources, "an export without a backward is never shown as joint") {
  succeed(false, true);
  CHECK(view().path == "recorded");
  CHECK_THAT(print_graph(view(GraphSource::kExported)).text(),
             Catch::Matchers::StartsWith("# forward graph") && Contains("this is no joint graph"));
}

TEST_CASE_METHOD(BothSources, "an export of a part of the step is shown only on request") {
  succeed(true, false);
  CHECK(view().path == "recorded");
  CHECK_THAT(view().notes.at(0), Contains("only a part"));
  CHECK(view(GraphSource::kExported).path == "aot");
}

TEST_CASE_METHOD(BothSources, "asking for an export that failed gives every cause") {
  fail("dynamo");
  fail("aot");
  CHECK_THROWS_WITH(view(GraphSource::kExported),
                    "there is no exported graph: path dynamo failed: no way; "
                    "path aot failed: no way");
  CHECK_THROWS_WITH(view_graph(recorded.capture(), {.rank = 1}), "rank 1 has not been recorded");
}

TEST_CASE_METHOD(Stack, "a step that raised is shown up to the op that failed, as incomplete") {
  add_layers(1);
  forward(layers[0]);
  enter("aten.add.Tensor", {x, tensor("f32[8, 4]")});
  fail();
  fact("exception", {{"type", "RuntimeError"s}, {"message", "mixed\nmore"s}});
  trace.ending = Trace::Ending::kRaised;
  const GraphDocument printed = document();
  CHECK_FALSE(printed.view.complete);
  CHECK_THAT(
      printed.text(),
      Contains("# note: incomplete at model.py:3: the script raised RuntimeError: mixed\n") &&
          Contains("aten.add.Tensor(redistribute, constant)  # failed\n"));
}

TEST_CASE("a pass is not applied when another rank would then disagree") {
  const auto gathers = [](int rank) {
    Stack run(rank);
    const Id group = run.group(run.tp);
    const Id first =
        run.collective(CollectiveKind::kAllGather, group, run.tensor("f32[2]"), "f32[4]");
    const Id shard = rank == 0 ? run.tensor("f32[2]") : run.op("aten.mm", {first}, "f32[2]");
    run.collective(CollectiveKind::kAllGather, group, shard, "f32[4]");
    return run.build();
  };
  Capture capture{.world_size = 2, .ranks = {{0, gathers(0)}}};
  const GraphView alone = view_graph(capture, {.pass = graph::Pass::kBucket});
  CHECK(alone.pass_summary.value().after.calls == 1);
  CHECK(peers_of(alone) == std::vector{1});

  capture.ranks[1] = gathers(1);
  const GraphView checked = view_graph(capture, {.pass = graph::Pass::kBucket});
  CHECK(checked.pass_summary.value().after.calls == 2);
  CHECK_THAT(checked.notes.back(), Contains("rank 1 would issue its collectives in another order"));
}

TEST_CASE_METHOD(Stack, "JSON holds every layer, and each name is defined once before its use") {
  add_layers(3);
  step();
  const auto json = nlohmann::json::parse(
      render_graph_json(document().view, [](const std::string& file) { return file.substr(9); }));
  std::set<std::string> defined;
  for (const auto& input : json["inputs"]) CHECK(defined.insert(input["name"]).second);
  for (const auto& node : json["nodes"]) {
    for (const auto& input : node["inputs"]) CHECK(defined.contains(input));
    for (const auto& output : node["outputs"]) CHECK(defined.insert(output["name"]).second);
  }
  CHECK(json["nodes"].size() == 17);
  CHECK(json["collectives"][0] == nlohmann::json::parse(R"({
    "kind": "reduce_scatter", "axis": "tp", "phase": "forward", "implicit": false, "count": 3,
    "bytes": 128, "file": "model.py", "line": 3, "column": 12, "end_line": 3, "end_column": 55})"));
}

TEST_CASE_METHOD(Stack, "DOT has a box for folded layers, and quotes the user's names") {
  add_layers(3);
  region(R"(a"]; evil [label="\)");
  step();
  const std::string dot = render_graph_dot(document().view);
  CHECK_THAT(dot, Contains(R"(label="a\"]; evil [label=\"\\\l";)") &&
                      Contains(R"([shape=box3d, label="blocks.1 to blocks.2\lsame as blocks.0\l)"));
  CHECK(std::ranges::count(dot, '{') == std::ranges::count(dot, '}'));
}

}  // namespace
}  // namespace shardlens
