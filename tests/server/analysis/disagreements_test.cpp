#include <catch2/catch.hpp>

#include "tests/server/analysis/captures.h"

namespace shardlens::testing {
namespace {

void communicate(TraceBuilder& run, Id mesh, CollectiveKind kind, const char* type = "f32[4]") {
  run.collective(kind, run.group(mesh), run.tensor(type), type);
}

TEST_CASE("a hang is shown on the call that is out of line, with the other rank's place") {
  const int odd = GENERATE(0, 1);
  const Capture capture = capture_of("save()\nbarrier()\n", [&](TraceBuilder& run, Id mesh) {
    if (run.trace.rank == odd) {
      run.at("save()");
      communicate(run, mesh, CollectiveKind::kAllGather);
    }
    run.at("barrier()");
    communicate(run, mesh, CollectiveKind::kBarrier);
  });
  const std::vector<Diagnostic> found = analyze(capture, {}).diagnostics;
  REQUIRE(found.size() == 1);
  CHECK(found[0].location.range.begin.line == 1);
  CHECK(found[0].message.starts_with("rank " + std::to_string(odd) + " waits in all_gather"));
  REQUIRE(found[0].related.size() == 1);
  CHECK(found[0].related[0].location.range.begin.line == 2);
}

TEST_CASE("a call is missing only from a rank that has finished") {
  const auto ending = GENERATE(Trace::Ending::kFinished, Trace::Ending::kNotYet);
  const Capture capture = capture_of("total()\n", [&](TraceBuilder& run, Id mesh) {
    run.at("total()");
    if (run.trace.rank == 0) {
      communicate(run, mesh, CollectiveKind::kAllReduce);
    } else {
      run.trace.ending = ending;
    }
  });
  CHECK(findings_in(capture) ==
        (ending == Trace::Ending::kNotYet
             ? Lines{}
             : Lines{"1: error[collective-mismatch] rank 0 waits in all_reduce on `tp` for rank 1, "
                     "which never calls it"}));
}

TEST_CASE("sizes must agree, except in an all-to-all") {
  const auto kind = GENERATE(CollectiveKind::kAllReduce, CollectiveKind::kAllToAll);
  const Capture capture = capture_of("call()\n", [&](TraceBuilder& run, Id mesh) {
    run.at("call()");
    communicate(run, mesh, kind, run.trace.rank == 0 ? "f32[4]" : "f32[5]");
  });
  CHECK(findings_in(capture).size() == (kind == CollectiveKind::kAllReduce ? 1 : 0));
}

TEST_CASE("a hang is a note when the ranks branched on different made-up numbers") {
  const bool different = GENERATE(false, true);
  const std::string text = "mean = loss.item() / 2\nif mean < 1:\n    save()\n";
  const Capture capture = capture_of(text, [&](TraceBuilder& run, Id mesh) {
    run.at("loss.item()");
    const Id read = run.add_op({.name = "aten.item.default", .kind = Call::Kind::kRead},
                               {run.tensor("f32[1]")}, {});
    run.fact("made_up_read", {{"hash", std::to_string(different ? run.trace.rank : 0)}}, read);
    if (run.trace.rank == 0) {
      run.at("save()");
      communicate(run, mesh, CollectiveKind::kAllGather);
    }
  });
  const std::vector<Diagnostic> found = analyze(capture, {}).diagnostics;
  REQUIRE(found.size() == 1);
  CHECK(found[0].severity == (different ? Severity::kNote : Severity::kError));
}

TEST_CASE("a loop that was left early is compared by its length, unless it can break") {
  const bool breaks = GENERATE(false, true);
  const std::string text =
      std::string("for x in data:\n    sync()\n") + (breaks ? "    if done: break\n" : "");
  const Capture capture = capture_of(text, [&](TraceBuilder& run, Id mesh) {
    run.at("sync()");
    communicate(run, mesh, CollectiveKind::kAllReduce);
    run.at("for x in data");
    run.fact("loop_left", {{"length", 7.0 + run.trace.rank}});
  });
  CHECK(findings_in(capture) ==
        (breaks ? Lines{}
                : Lines{"2: error[collective-mismatch] rank 1 goes through the loop around this "
                        "all_reduce on `tp` 8 times, but rank 0 only 7"}));
}

}  // namespace
}  // namespace shardlens::testing
