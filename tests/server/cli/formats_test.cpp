#include "server/cli/output/formats.h"

#include <algorithm>

#include <catch2/catch.hpp>
#include <nlohmann/json.hpp>

#include "server/cli/output/summary.h"
#include "tests/server/cli/outcomes.h"

namespace shardlens::cli {
namespace {

using Catch::Contains;
using Catch::StartsWith;
using nlohmann::json;

struct Example {
  testing::TraceBuilder run;
  Outcome outcome;

  explicit Example(const std::string& text = "caf\u00e9 = gain.to_local()\ny = caf\u00e9 * x\n") {
    run.file("/p/train.py", text);
    outcome.targets = {testing::target_of(run)};
  }

  Diagnostic& add(Severity severity, std::string_view snippet, std::size_t target = 0) {
    return outcome.targets.at(target).analysis.diagnostics.emplace_back(
        Diagnostic{.rule = "wrong-gradient",
                   .severity = severity,
                   .message = "it differs",
                   .location = testing::location_of(run, snippet)});
  }

  [[nodiscard]] Places places() const { return {outcome, "/p"}; }
  [[nodiscard]] std::string full() const { return render_full(outcome, places(), {}); }
};

TEST_CASE("The full format shows the source, and columns count characters") {
  Example example;
  Diagnostic& diagnostic = example.add(Severity::kError, "gain.to_local()");
  diagnostic.label = "here";
  diagnostic.related = {{testing::location_of(example.run, "x"), "sharded"}};
  diagnostic.notes = {"one\n::two"};
  diagnostic.help = {"mend it"};
  diagnostic.ranks = {0, 1, 2, 5};
  CHECK(example.full() ==
        "error[wrong-gradient]: it differs\n"
        " --> train.py:1:8\n"
        "  |\n"
        "1 | caf\u00e9 = gain.to_local()\n"
        "  |        ^^^^^^^^^^^^^^^ here\n"
        " ::: train.py:2:12\n"
        "  |\n"
        "2 | y = caf\u00e9 * x\n"
        "  |            - sharded\n"
        "  = note: one\n"
        "  |       ::two\n"
        "  = help: mend it\n"
        "  = ranks: 0-2, 5\n"
        "\n"
        "target tiny: 2 ranks, torch 2.14.1, recorded rank 0\n"
        "  no tensor operation ran: is this the file that torchrun starts?\n"
        "\n"
        "1 error\n");
}

TEST_CASE("An excerpt leaves out the middle of a long range and the far end of a long line") {
  const std::string call = "f(\r\n\ta,\r\n\tb,\r\n\tc,\r\n)";
  Example example("y = " + call + " # " + std::string(5000, 'z') + "\r\n");
  example.add(Severity::kNote, call);
  CHECK_THAT(example.full(), Contains("1 | y = f(\n  |     ^^\n2 |     a,\n  | ...\n5 | ) # zz"));
  CHECK(example.full().size() < 600);
}

TEST_CASE("Findings are merged over targets, worst first") {
  Example example;
  example.outcome.targets.push_back(testing::target_of(example.run, "big"));
  example.add(Severity::kNote, "gain");
  example.add(Severity::kNote, "gain", 1);
  example.add(Severity::kError, "x", 1);
  CHECK_THAT(render_concise(example.outcome, example.places(), {}),
             StartsWith("train.py:2:12: error[wrong-gradient]: it differs (big)\n"
                        "train.py:1:8: note[wrong-gradient]: it differs (tiny, big)\n"));
}

TEST_CASE("The exit status follows --fail-on") {
  Example example;
  example.add(Severity::kNote, "x");
  CHECK(example.outcome.exit_status() == ExitStatus::kClean);
  example.add(Severity::kWarning, "x");
  CHECK(example.outcome.exit_status() == ExitStatus::kFindings);
  example.outcome.fail_on = Severity::kError;
  CHECK(example.outcome.exit_status() == ExitStatus::kClean);
  example.add(Severity::kError, "x");
  example.outcome.fail_on.reset();
  CHECK(example.outcome.exit_status() == ExitStatus::kClean);
}

TEST_CASE("A run that was cut short looks clean in no format") {
  Example example;
  example.run.at("x");
  example.run.fact("limit", {{"message", "it timed out"}, {"help", "wait longer"}});
  Outcome& outcome = example.outcome;
  outcome = {.targets = {testing::target_of(example.run)}, .fail_on = std::nullopt};
  outcome.targets[0].analysis.complete = false;
  const Places places = example.places();

  CHECK(outcome.exit_status() == ExitStatus::kFailed);
  CHECK_THAT(example.full(), Contains("Incomplete") && !Contains("No findings"));
  CHECK_THAT(render_concise(outcome, places, {}), Contains("Incomplete"));
  CHECK_THAT(render_failures(outcome, places, {}),
             StartsWith("shardlens: it timed out\n --> train.py:2:12") && Contains("wait longer"));
  const json output = json::parse(render_json(outcome, places));
  CHECK(output["complete"] == false);
  CHECK(output["diagnostics"].empty());
  CHECK(output["failures"][0]["line"] == 2);
  const json sarif = json::parse(render_sarif(outcome, places));
  CHECK(sarif["runs"][0]["invocations"][0]["executionSuccessful"] == false);
  CHECK_THAT(render_github(outcome, places), StartsWith("::error ") && Contains("it timed out"));
  CHECK_THAT(render_job_summary(outcome, places), Contains("Incomplete"));
  CHECK_THAT(render_junit(outcome, places), Contains(R"(<error message="it timed out">)"));
}

TEST_CASE("Annotations have columns only within one line, and a note is a notice") {
  Example example;
  example.add(Severity::kWarning, "gain").help = {"100% sure"};
  example.add(Severity::kNote, "()\ny");
  CHECK(render_github(example.outcome, example.places()) ==
        "::warning file=train.py,line=1,endLine=1,col=8,endColumn=12,"
        "title=shardlens (wrong-gradient)::it differs%0Ahelp: 100%25 sure\n"
        "::notice file=train.py,line=1,endLine=2,title=shardlens (wrong-gradient)::it differs\n");
}

TEST_CASE("JUnit fails only what fails the call") {
  Example example;
  example.add(Severity::kWarning, "gain");
  example.add(Severity::kNote, "x");
  CHECK_THAT(render_junit(example.outcome, example.places()),
             Contains(R"(<testsuite name="tiny" tests="2" failures="1" errors="0">)"));
}

TEST_CASE("SARIF has fixes, and keeps Python from becoming a link or a placeholder") {
  Example example;
  Diagnostic& diagnostic = example.add(Severity::kError, "gain");
  diagnostic.message = "blocks[0](x) in {0}";
  diagnostic.fixes = {{"Rename", {{diagnostic.location, "a"}, {diagnostic.location, "b"}}}};
  const json sarif = json::parse(render_sarif(example.outcome, example.places()));
  const json& result = sarif["runs"][0]["results"][0];
  CHECK(result["message"]["text"] == R"(blocks\[0\](x) in {{0}})");
  CHECK(result["fixes"][0]["artifactChanges"].size() == 1);
  CHECK(result["fixes"][0]["artifactChanges"][0]["replacements"].size() == 2);
}

TEST_CASE("No format passes on a control character or a tag, wherever it stands") {
  const std::string hostile = "<script>\x1b[2J\u009b\r\n::stop-commands::x\xff";
  testing::TraceBuilder run;
  run.file("/p/" + hostile, "x = 1 # \x1b[2J\n");
  run.at("x");
  run.redistribute(run.dtensor("f32[8]", run.mesh({{hostile, 2}}), "S(0)"), "R");
  Outcome outcome{.targets = {testing::target_of(run, hostile), testing::target_of(run)}};
  const Location at = testing::location_of(run, "x");
  outcome.failures = {{hostile, hostile, at}};
  outcome.targets[0].remarks = {hostile};
  outcome.targets[0].analysis.diagnostics = {{"graph-break",
                                              Severity::kError,
                                              hostile,
                                              at,
                                              hostile,
                                              {hostile},
                                              {hostile},
                                              hostile,
                                              {{at, hostile}},
                                              {{hostile, {{at, hostile}}}}}};
  const Places places(outcome, "/p");
  for (const std::string& text :
       {render_full(outcome, places, {}), render_failures(outcome, places, {}),
        render_concise(outcome, places, {}), render_json(outcome, places),
        render_sarif(outcome, places), render_github(outcome, places),
        render_job_summary(outcome, places), render_junit(outcome, places)}) {
    CHECK(text.find_first_of("\x1b\x9b\r\xff") == std::string::npos);
    CHECK_THAT(text, Contains("stop-commands") && !Contains("\n::stop"));
  }
  CHECK_THAT(render_job_summary(outcome, places), !Contains("<script"));
  CHECK_THAT(render_junit(outcome, places), !Contains("<script"));
}

TEST_CASE("A long table of collectives keeps the largest rows") {
  std::string text;
  for (int line = 1; line <= 40; ++line) text += "f(" + std::to_string(line) + ")\n";
  testing::TraceBuilder run;
  run.file("/p/train.py", text);
  const Id mesh = run.mesh({{"tp", 2}});
  for (int line = 1; line <= 40; ++line) {
    run.at("f(" + std::to_string(line) + ")");
    run.redistribute(run.dtensor("f32[" + std::to_string(line * 2) + "]", mesh, "S(0)"), "R");
  }
  const Outcome outcome{.targets = {testing::target_of(run)}};
  const CollectiveTable table = tabulate_collectives(outcome.targets[0], Places(outcome, "/p"));
  CHECK(table.rows.at(1) ==
        std::vector<std::string>{"forward", "tp", "all_gather", "1", "136 B", "train.py:17"});
  CHECK_THAT(table.left_out, StartsWith("and 16 smaller rows"));
}

}  // namespace
}  // namespace shardlens::cli
