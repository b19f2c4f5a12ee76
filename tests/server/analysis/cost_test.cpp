#include <catch2/catch.hpp>

#include "tests/server/analysis/captures.h"

namespace shardlens::testing {
namespace {

TEST_CASE("a ring moves all but a rank's own part, and an all-reduce does so twice") {
  const Settings settings{.links = {{"tp", {.bandwidth = 1000, .latency = 0.5}}}};
  CollectiveSummary gather{
      .kind = CollectiveKind::kAllGather, .axis = "tp", .group_size = 4, .count = 2, .bytes = 4000};
  CHECK(traffic_of(gather, settings) == Traffic{2, 8000, 6000, 9.0});
  gather.kind = CollectiveKind::kAllReduce;
  CHECK(traffic_of(gather, settings) == Traffic{2, 8000, 12000, 18.0});
  gather.group_size = 1;
  CHECK(traffic_of(gather, settings).moved == 0);
}

TEST_CASE("an all-to-all moves all that a rank sends but its own piece") {
  const CollectiveSummary exchange{
      .kind = CollectiveKind::kAllToAll, .group_size = 8, .count = 1, .bytes = 256 << 10};
  CHECK(traffic_of(exchange, {}).moved == 224 << 10);
}

TEST_CASE("traffic is told by axis and phase, without set-up") {
  const Capture capture = capture_of("layer(x)\n", [](TraceBuilder& run, Id mesh) {
    run.at("layer(x)");
    for (const Phase phase : {Phase::kSetup, Phase::kForward, Phase::kForward, Phase::kBackward}) {
      run.context.phase = phase;
      run.redistribute(run.dtensor("f32[512]", mesh, "S(0)"), "R");
    }
  });
  const Cost cost = analyze(capture, {.links = {{"tp", {1024, 0}}}}).cost;
  CHECK(cost.total.count == 3);
  CHECK(spell_traffic_by_axis(cost) ==
        Lines{"tp: moves 2 KiB forward, 1 KiB backward a step, about 3.0 s"});
}

TEST_CASE("what follows the last training loop is no part of a step") {
  const Capture capture = capture_of("x[1:]\n", [](TraceBuilder& run, Id mesh) {
    run.at("x[1:]");
    const Id x = run.dtensor("f32[512]", mesh, "S(0)");
    const auto slice_in = [&](Phase phase) {
      run.context.phase = phase;
      run.enter("aten.slice.Tensor", {x});
      run.leave({run.redistribute(x, "R")});
    };
    for (int loop = 0; loop < 2; ++loop) {
      slice_in(Phase::kForward);
      run.context.phase = Phase::kBackward;
      run.op("aten.cos.default", {run.tensor("f32[2]")}, "f32[2]");
      run.fact("training_ended", {});
    }
    slice_in(Phase::kForward);
  });
  const Analysis analysis = analyze(capture, {});
  CHECK(analysis.cost.total.count == 2);
  REQUIRE(analysis.collectives.size() == 2);
  CHECK(spell_time(analysis.collectives[1]) == "after loop");
  CHECK_THAT(findings_in(capture).at(0), Catch::Contains("4 KiB a step, in 2 calls"));
}

TEST_CASE("an implicit collective is a warning from 1 MiB") {
  const auto finding_for = [](const char* type) {
    return findings_in(capture_of("x[1:]\n", [&](TraceBuilder& run, Id mesh) {
      run.at("x[1:]");
      const Id x = run.dtensor(type, mesh, "S(0)");
      run.enter("aten.slice.Tensor", {x});
      run.leave({run.redistribute(x, "R")});
    }));
  };
  const std::string text = "[implicit-collective] `slice` causes an implicit all_gather on `tp`: ";
  CHECK(finding_for("f32[512, 512]") == Lines{"1: warning" + text + "1 MiB a step"});
  CHECK(finding_for("f32[512, 256]") == Lines{"1: note" + text + "512 KiB a step"});
}

TEST_CASE("the peak counts what is alive at once, with the optimizer's state from the start") {
  const Capture capture = capture_of("f(w)\ng(h)\nstep()\n", [](TraceBuilder& run, Id /*mesh*/) {
    const Id weight = run.role(run.tensor("f32[256]"), Role::Kind::kParameter, "w");
    run.at("f(w)");
    const Id hidden = run.op("aten.sin.default", {weight}, "f32[2048]");
    run.at("g(h)");
    run.context.phase = Phase::kBackward;
    run.role(run.op("aten.cos.default", {hidden}, "f32[256]"), Role::Kind::kGradient, "w");
    run.op("aten.alias.default", {weight}, "f32[256]", Call::Kind::kView);
    run.free(hidden);
    run.at("step()");
    run.context.phase = Phase::kOptimizer;
    run.op("aten.alias.default", {weight}, "f32[256]", Call::Kind::kView);
    run.role(run.op("aten.zeros.default", {}, "f32[512]"), Role::Kind::kOptimizerState, "w");
  });
  CHECK(spell_parts(analyze(capture, {}).memory.peak.use) ==
        "parameters 1 KiB, gradients 1 KiB, optimizer state 2 KiB, activations 8 KiB");
  CHECK(findings_in(capture, {.memory_budget = 12 << 10}).empty());
  CHECK(
      findings_in(capture, {.memory_budget = 11 << 10}) ==
      Lines{"2: error[memory-budget] rank 0 needs 12 KiB at its peak, over the budget of 11 KiB"});
}

TEST_CASE("copies of weights and the buffers of DDP are no activations") {
  const Capture capture = capture_of("f(w)\n", [](TraceBuilder& run, Id /*mesh*/) {
    const Id weight = run.role(run.tensor("f32[512]"), Role::Kind::kParameter, "w");
    const Id half = run.op("aten._to_copy.default", {weight}, "bf16[512]");
    run.op("aten.sin.default", {half}, "bf16[512]");
    run.context.agent = "ddp";
    run.op("aten.empty.memory_format", {}, "f32[512]", Call::Kind::kFactory);
  });
  CHECK(spell_parts(analyze(capture, {}).memory.peak.use) ==
        "parameters 3 KiB, activations 1 KiB, buffers 2 KiB");
}

}  // namespace
}  // namespace shardlens::testing
