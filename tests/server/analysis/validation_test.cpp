#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include <catch2/catch.hpp>

#include "server/analysis/validation/op_comparison.h"
#include "server/analysis/validation/operators.h"
#include "server/analysis/validation/run_failure.h"
#include "server/analysis/validation/skip_reasons.h"
#include "server/analysis/validation/summary.h"
#include "server/analysis/validation/validate.h"
#include "tests/support/trace_builder.h"

namespace shardlens::validation {
namespace {

using testing::TraceBuilder;
using Script = std::function<void(TraceBuilder& run, Id mesh, Recording& recording)>;
using Verdict = ValidationSummary::Verdict;

/// Two ranks on the mesh `tp`, at the first line of a file.
Run run_of(const Script& script) {
  Run run;
  for (int rank = 0; rank < 2; ++rank) {
    TraceBuilder builder(rank, 2);
    builder.file("/p/train.py", "first()\nsecond()\n");
    builder.at("first()");
    const Id mesh = builder.mesh({{"tp", 2}});
    Recording recording{.program = rank, .mesh_ranks = {{mesh, {0, 1}}}};
    script(builder, mesh, recording);
    recording.trace = builder.build();
    recording.ops = {0, builder.now()};
    run.push_back(std::move(recording));
  }
  return run;
}

Ranks indexed(const Script& script) {
  Ranks ranks;
  for (Recording& recording : run_of(script)) ranks.emplace_back(std::move(recording));
  return ranks;
}

void product(TraceBuilder& run, Id mesh, Recording& /*recording*/) {
  const Id x = run.dtensor("f32[8, 4]", mesh, "S(0)");
  run.dtensor_op("aten.mm.default", {x, run.dtensor("f32[4, 4]", mesh, "R")}, "f32[8, 4]", "S(0)");
}

/// Finds no error in any check, and cannot run the script on one rank.
class AgreeingBackend : public Backend {
 public:
  std::function<void()> on_alone = [] {};

  void progress(const std::string& /*message*/, double /*fraction*/) override {}
  Run record(RunKind kind, int /*world_size*/, const Given& /*given*/) override {
    if (kind != RunKind::kAlone) return run_of(product);
    on_alone();
    return run_of([](TraceBuilder& run, Id, Recording&) {
      run.fact("exception", {{"type", "AssertionError"}, {"message", "needs 2 ranks"}});
    });
  }
  void end_runs() override {}
  Executed execute(const Execution& execution) override {
    return {.measurements =
                std::vector(execution.checks.size(), Measurement{.result = Comparison()})};
  }
  void release(int /*batch*/) override {}
  Comparison compare(const Numbers&, const Numbers&, Precision,
                     const std::vector<Numbers>&) override {
    return {};
  }
  double tolerance(Precision /*precision*/) override { return 0; }
  bool replicas_agree(const Numbers& /*assembled*/) override { return true; }
  std::vector<int> first_equals(const std::vector<Numbers>& tensors) override {
    return std::vector(tensors.size(), 0);
  }
  std::vector<Magnitude> magnitudes(const std::vector<Numbers>& /*tensors*/) override { return {}; }
  std::vector<std::vector<ReferenceValue>> reference_forward(
      int, int, ReferenceKind, const std::vector<ReferenceCall>&) override {
    return {};
  }
  ReferenceGradients reference_backward(int, const std::vector<std::map<int, Numbers>>&) override {
    return {};
  }
  Exported exported(int /*program*/) override { return {}; }
};

TEST_CASE("pieces make up a whole only if they fit their sharding") {
  using enum Placement::Kind;
  const auto whole = [](std::vector<Axis> axes, std::vector<Shape> pieces) {
    return assembled_shape(axes, pieces);
  };
  CHECK(whole({{kShard, 3, 1}}, {{2, 3}, {2, 1}, {0}}) == Shape{2, 4});
  CHECK(whole({{kReplicate, 2}, {kShard, 2, 0}}, {{3}, {2}, {3}, {2}}) == Shape{5});
  CHECK_FALSE(whole({{kShard, 2, 1}}, {{2, 3}, {3, 3}}));
  CHECK_FALSE(whole({{kPartial, 2}}, {{2}, {3}}));
  CHECK_FALSE(whole({{kShard, 2, 0, 2}}, {{3}, {3}}));

  const Sharding strided{{4, 5}, {"dp"}, {{kShard, 2, 0, 2}}, {8}};
  std::vector<int> owners;
  for (std::int64_t row = 0; row < 8; ++row) owners.push_back(strided.owner({row}));
  CHECK(owners == std::vector{4, 4, 5, 5, 4, 4, 5, 5});
}

TEST_CASE("an operator is known by its whole name, not by a part") {
  CHECK(has_trait({.name = "aten.mm.default"}, Trait::kMatrixProduct));
  CHECK_FALSE(has_trait({.name = "aten.lgamma.default"}, Trait::kMatrixProduct));
  CHECK_FALSE(has_trait({.name = "mine.sort.default"}, Trait::kIndicesSecond));
  CHECK_FALSE(has_trait({.name = "mine.fused_attention.default"}, Trait::kPrivateResults));
}

TEST_CASE("a value comes from the writes to its storage that came before") {
  Id view = kNone;
  const Ranks ranks = indexed([&](TraceBuilder& run, Id, Recording&) {
    const Id base = run.op("aten.tanh.default", {run.tensor("f32[4]")}, "f32[4]");
    view = run.op("aten.slice.Tensor", {base}, "f32[2]", Call::Kind::kView);
    run.in_place("aten.neg_.default", {base});
  });
  CHECK(ranks[0].piece({view, 2}).origins == std::vector<Id>{1});
  CHECK(ranks[0].piece({view, 3}).origins == std::vector<Id>{1, 2});
  CHECK(ranks[0].ancestors({2}) == std::set<Id>{0, 2});
}

TEST_CASE("the choice among a split's views is a node, also where there is only one") {
  const Ranks ranks = indexed([](TraceBuilder& run, Id, Recording&) {
    const Id view =
        run.op("aten.split.Tensor", {run.tensor("f32[4]")}, "f32[4]", Call::Kind::kView);
    run.op("aten.tanh.default", {view}, "f32[4]");
  });
  REQUIRE(ranks[0].size() == 3);
  CHECK(ranks[0][1].name == "pick");
  CHECK(ranks[0][2].parents == std::vector<Id>{1});
}

TEST_CASE("an op on DTensors is one check on all ranks, and blames the rank of the element") {
  const Ranks ranks = indexed(product);
  const OpComparison ops(ranks);
  REQUIRE(ops.checks().size() == 1);
  const Check& check = ops.checks().front();
  CHECK(check.inputs.at(0).probes.size() == 2);
  CHECK(check.outputs.at(0).source == 2);
  CHECK(check.inputs[0].probes[1].before < check.outputs[0].probes[1].before);

  const Comparison off{.outcome = Comparison::Outcome::kDiffers, .element = {6, 1}};
  const std::vector<Measurement> measured = {{.result = off, .operand = 2}};
  const auto divergence = ops.first_divergence(measured, false);
  REQUIRE(divergence);
  CHECK(divergence->rank == 1);
  CHECK(divergence->place.line() == "train.py:1");
  CHECK_FALSE(ops.first_divergence(measured, true));
}

TEST_CASE("an op on which the ranks disagree is a gap, and no check") {
  const Ranks ranks = indexed([](TraceBuilder& run, Id mesh, Recording&) {
    run.from_local(run.tensor("f32[4]"), "f32[4]", mesh, run.trace.rank == 0 ? "R" : "P(sum)");
  });
  const OpComparison ops(ranks);
  Report report;
  const std::vector<Gap> gaps = ops.summarize({}, report);
  CHECK(ops.checks().empty());
  REQUIRE(gaps.size() == 1);
  CHECK_FALSE(gaps[0].covered);
}

TEST_CASE("a parameter excuses a difference only if the script rearranged it") {
  const auto reason_after = [](const std::string& operation) {
    const Ranks ranks = indexed([&](TraceBuilder& run, Id mesh, Recording& recording) {
      const Id loaded = run.tensor("f32[4, 4]");
      run.digest(loaded, "weights");
      run.at("second()");
      const Id weight =
          run.from_local(run.op(operation, {loaded}, "f32[4, 4]"), "f32[4, 4]", mesh, "R");
      recording.modules = {{.calls = {{.members = {{"weight", {weight, run.now()}}}}}}};
    });
    return reason_to_skip_module(ranks[0], ranks[0].recording().modules[0]);
  };
  CHECK(reason_after("aten.index_select.default") ==
        "`weight` was rearranged for the mesh at train.py:2");
  CHECK(reason_after("mine.select_scale.default").empty());
}

TEST_CASE("a run is blamed on the rank that failed by itself, and else on its collectives") {
  const auto failure_with = [](bool second_raises) {
    const Run ranks = run_of([&](TraceBuilder& run, Id mesh, Recording& recording) {
      const bool is_first = recording.derailed = run.trace.rank == 0;
      if (is_first) {
        run.collective(CollectiveKind::kAllReduce, run.group(mesh), run.tensor("f32[4]"), "f32[4]");
      }
      if (is_first || second_raises) {
        run.fact("exception", {{"type", is_first ? "KeyError" : "OSError"}, {"message", "no"}});
        run.trace.ending = Trace::Ending::kRaised;
      }
    });
    Report report;
    find_failure(ranks).value().add_to(report);
    return report.trace();
  };
  CHECK_THAT(summarize_validation(failure_with(true)).headline,
             Catch::Contains("rank 1 raises OSError"));
  const std::optional<Diagnostic> mismatch = mismatch_of(failure_with(false));
  REQUIRE(mismatch);
  CHECK_THAT(mismatch->message, Catch::Contains("for rank 1, which never calls it"));
  CHECK(mismatch->location.range.begin.line == 1);
}

TEST_CASE("a reference that the script rules out gives `partial`, and an exception no verdict") {
  AgreeingBackend backend;
  const ValidationSummary ruled_out = summarize_validation(validate(backend, {.world_size = 2}));
  CHECK(ruled_out.verdict == Verdict::kPartial);
  CHECK_THAT(ruled_out.lines.back(), Catch::Contains("the script does not get past"));

  backend.on_alone = [] { throw std::out_of_range("no such row"); };
  const ValidationSummary broken = summarize_validation(validate(backend, {.world_size = 2}));
  CHECK(broken.verdict == Verdict::kNotValidated);
  CHECK_THAT(broken.headline, Catch::Contains("shardlens failed while it validated: no such row"));
}

}  // namespace
}  // namespace shardlens::validation
