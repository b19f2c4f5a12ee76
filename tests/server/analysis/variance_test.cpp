#include <catch2/catch.hpp>

#include "tests/server/analysis/captures.h"

namespace shardlens::testing {
namespace {

const std::string kLayer = "y = x @ w\ny = y + b\ny = total(y)\ny = relu(y)\nwrap(y)\n";

/// The local result of a row-parallel layer.
Id pending_sum(TraceBuilder& run, Id mesh) {
  run.at("x @ w");
  const Id x = run.to_local(run.dtensor("f32[4, 8]", mesh, "S(1)"));
  const Id w = run.to_local(run.dtensor("f32[8, 4]", mesh, "S(0)"));
  return run.op("aten.mm.default", {x, w}, "f32[4, 4]");
}

Id add_bias(TraceBuilder& run, Id mesh, Id y) {
  run.at("y + b");
  return run.op("aten.add.Tensor", {y, run.to_local(run.dtensor("f32[4]", mesh, "R"))},
                "f32[4, 4]");
}

Id all_reduce(TraceBuilder& run, Id mesh, Id y) {
  run.at("total(y)");
  return run.collective(CollectiveKind::kAllReduce, run.group(mesh), y, "f32[4, 4]");
}

Id activate(TraceBuilder& run, Id y) {
  run.at("relu(y)");
  return run.op("aten.relu.default", {y}, "f32[4, 4]");
}

std::string only_finding(const Script& script) {
  const Lines found = findings_in(capture_of(kLayer, script));
  REQUIRE(found.size() <= 1);
  return found.empty() ? "" : found.front();
}

TEST_CASE("a pending sum may only be used once it is summed, and summed once") {
  CHECK(only_finding([](TraceBuilder& run, Id mesh) {
          activate(run, add_bias(run, mesh, all_reduce(run, mesh, pending_sum(run, mesh))));
        }).empty());
  CHECK(only_finding([](TraceBuilder& run, Id mesh) {
          all_reduce(run, mesh, activate(run, pending_sum(run, mesh)));
        }).starts_with("4: warning[partial-escape]"));
  CHECK(only_finding([](TraceBuilder& run, Id mesh) {
          all_reduce(run, mesh, add_bias(run, mesh, pending_sum(run, mesh)));
        }).starts_with("2: warning[partial-escape] a term that every `tp` rank holds in full"));
  CHECK(only_finding([](TraceBuilder& run, Id mesh) {
          all_reduce(run, mesh, all_reduce(run, mesh, pending_sum(run, mesh)));
        }).starts_with("3: warning[partial-escape] the tensor is already complete"));
}

TEST_CASE("data is settled by comparing ranks, and what is unknown never warns") {
  const auto declare = [](const std::string& hash_of_rank_1) {
    return only_finding([&](TraceBuilder& run, Id mesh) {
      const Id y = run.tensor("f32[4, 4]");
      if (!hash_of_rank_1.empty()) {
        run.digest(y, run.trace.rank == 0 ? "a" : hash_of_rank_1);
      }
      const Id activated = activate(run, y);
      run.at("wrap(y)");
      run.from_local(activated, "f32[4, 4]", mesh, "R");
    });
  };
  CHECK(declare("a").empty());
  CHECK(declare("").empty());
  CHECK(declare("b").starts_with("5: warning[replica-divergence]"));
}

TEST_CASE("equal numbers do not make a shard a replica") {
  CHECK(only_finding([](TraceBuilder& run, Id mesh) {
          run.at("wrap(y)");
          const Id shard = run.to_local(run.dtensor("f32[8, 4]", mesh, "S(0)"));
          run.digest(shard, "zeros");
          run.from_local(shard, "f32[4, 4]", mesh, "R");
        }).starts_with("5: warning[replica-divergence]"));
}

TEST_CASE("a gradient is judged by what the backward of from_local really did") {
  const bool sums = GENERATE(false, true);
  const std::string found = only_finding([&](TraceBuilder& run, Id mesh) {
    run.at("wrap(y)");
    run.context.phase = Phase::kBackward;
    Id gradient = run.dtensor("f32[4, 4]", mesh, "P(sum)");
    run.enter("dtensor.to_local", {gradient});
    gradient = sums ? run.redistribute(gradient, "R") : gradient;
    run.leave({run.local(gradient)});
    run.from_local(run.local(gradient), "f32[4, 4]", mesh, "R");
  });
  CHECK(found.substr(0, found.find(']')) == (sums ? "" : "5: error[wrong-gradient"));
}

}  // namespace
}  // namespace shardlens::testing
