#include "server/cli/baseline/baseline.h"

#include <catch2/catch.hpp>

#include "server/cli/baseline/comparison.h"
#include "server/workspace/setup_error.h"
#include "tests/server/cli/outcomes.h"

namespace shardlens::cli {
namespace {

using Catch::Contains;

/// A script in which expressions redistribute a tensor on `tp`.
struct Script {
  testing::TraceBuilder run{0, 4};
  Id mesh = run.mesh({{"tp", 4}});

  explicit Script(const std::string& text = "a(x)\nb(x)\nc(x)\n") { run.file("/p/train.py", text); }

  Script& moves(std::string_view snippet, const char* from, const char* to,
                const char* type = "f32[256]", int skip = 0) {
    run.at(snippet, skip);
    run.redistribute(run.dtensor(type, mesh, from), to);
    return *this;
  }
  Script& gathers(std::string_view snippet, const char* type = "f32[256]", int skip = 0) {
    return moves(snippet, "S(0)", "R", type, skip);
  }

  [[nodiscard]] Outcome outcome() const { return {.targets = {testing::target_of(run)}}; }
  [[nodiscard]] TargetBaseline baseline() const {
    const Outcome now = outcome();
    return snapshot(now.targets[0], Places(now, "/p"));
  }
  [[nodiscard]] std::vector<Diagnostic> against(const Script& before) const {
    Outcome now = outcome();
    compare_with_baseline(now.targets[0], before.baseline(), Places(now, "/p"));
    return now.targets[0].analysis.diagnostics;
  }
};

CaptureFailure refusal_of(std::string_view text) {
  try {
    parse_baseline(text, "/p/baseline.json");
  } catch (const SetupError& error) {
    return error.failure();
  }
  return {};
}

TEST_CASE("Moving, wrapping and commenting lines changes nothing in a baseline") {
  CHECK(Script("y = f(a, b)\n").gathers("f(a, b)").baseline() ==
        Script("\r\n\r\nz = f(  # why\r\n  a,\r\n  b\r\n)")
            .gathers("f(  # why\r\n  a,\r\n  b\r\n)")
            .baseline());
}

TEST_CASE("New traffic is blamed on its own line") {
  const auto found =
      Script().gathers("a(x)").gathers("b(x)").gathers("b(x)").gathers("c(x)").against(
          Script().gathers("a(x)").gathers("c(x)"));
  REQUIRE(found.size() == 1);
  CHECK(found[0].rule == "communication-regression");
  CHECK(found[0].location.range.begin.line == 2);
  CHECK(found[0].message == "2 new forward all_gathers of 1 KiB each on `tp`, not in the baseline");
  CHECK_THAT(found[0].notes.at(0), Contains("4 calls moving 3 KiB, against 2 moving 1.5 KiB"));
}

TEST_CASE("A collective that grew is told from a new one") {
  const auto found = Script().gathers("a(x)", "f32[1024]").against(Script().gathers("a(x)"));
  REQUIRE(found.size() == 1);
  CHECK_THAT(found[0].message, Contains("of 4 KiB on `tp`, up from 1 KiB"));
}

TEST_CASE("Renamed code is not blamed, even beside new traffic") {
  const Script before = Script().gathers("a(x)");
  CHECK(Script().gathers("b(x)").against(before).empty());
  const auto found = Script().gathers("b(x)").moves("c(x)", "P(sum)", "R").against(before);
  REQUIRE(found.size() == 1);
  CHECK(found[0].location.range.begin.line == 3);
}

TEST_CASE("Less traffic passes, also in another kind of collective; as much in more calls fails") {
  const Script before = Script().moves("a(x)", "P(sum)", "R");
  CHECK(Script().against(before).empty());
  CHECK(Script().moves("a(x)", "P(sum)", "S(0)").against(before).empty());
  CHECK(Script().moves("a(x)", "P(sum)", "S(0)").gathers("b(x)").against(before).size() == 2);
}

TEST_CASE("An all-to-all counts with all that it sends to other ranks") {
  const auto exchanging = [](const char* type) {
    return Script().moves("a(x)", "S(0)", "S(1)", type);
  };
  const Script before = Script().gathers("a(x)", "f32[48, 4]");
  CHECK(exchanging("f32[64, 8]").against(before).empty());
  CHECK(exchanging("f32[128, 8]").against(before).size() == 1);
}

TEST_CASE("Set-up is not gated") {
  Script now;
  now.run.context.phase = Phase::kSetup;
  CHECK(now.gathers("a(x)").against(Script()).empty());
}

TEST_CASE("Only the graph breaks of the baseline are accepted") {
  Script script;
  Outcome now = script.outcome();
  auto& diagnostics = now.targets[0].analysis.diagnostics;
  diagnostics = {{.rule = "graph-break", .location = testing::location_of(script.run, "a(x)")}};
  const TargetBaseline before = snapshot(now.targets[0], Places(now, "/p"));
  diagnostics.push_back(
      {.rule = "graph-break", .location = testing::location_of(script.run, "b(x)")});
  compare_with_baseline(now.targets[0], before, Places(now, "/p"));
  CHECK(diagnostics[0].location.range.begin.line == 2);
  CHECK(diagnostics[0].severity == Severity::kWarning);
  CHECK(diagnostics[1].severity == Severity::kNote);
}

TEST_CASE("A baseline reads back, also as editors save it, and never when cut short") {
  const Baseline baseline = {
      {{"t\"\u00e9", 4}, Script().gathers("a(x)").gathers("b(x)").baseline()}};
  const std::string text = render_baseline(baseline);
  CHECK(parse_baseline(text, "f") == baseline);

  std::string saved = "\xef\xbb\xbf";
  for (const char character : text) saved += character == '\n' ? "\r\n" : std::string{character};
  CHECK(parse_baseline(saved, "f") == baseline);

  for (std::size_t size = 0; size + 1 < text.size(); ++size) {
    REQUIRE_THAT(refusal_of(text.substr(0, size)).message, Contains("ends too early"));
  }
}

TEST_CASE("A damaged or newer baseline is refused with its cause") {
  const std::string text = render_baseline({{{"t", 4}, Script().gathers("a(x)").baseline()}});
  const auto with = [&](std::string_view from, std::string_view to) {
    return refusal_of(std::string(text).replace(text.find(from), from.size(), to));
  };
  CHECK_THAT(with(": 2,", ": 3,").message, Contains("has version 3"));
  CHECK_THAT(with("all_gather", "gossip").message, Contains("`kind` cannot be \"gossip\""));
  CHECK_THAT(with("1024", "-1").message, Contains("`bytes` is not a whole number"));
  CHECK_THAT(with("1024", "18446744073709551615").message, Contains("`bytes` cannot be"));
  CHECK_THAT(with("1024", "1e999").message, Contains("too large"));
  CHECK_THAT(with("\"steps\"", "\"step\"").message, Contains("`steps` is missing"));
  CHECK(with("  \"targets\"", "<<<<<<< HEAD\n").location.range.begin.line == 3);
  CHECK_THAT(refusal_of("[]").message, Contains("`shardlens_baseline` is missing"));
}

}  // namespace
}  // namespace shardlens::cli
