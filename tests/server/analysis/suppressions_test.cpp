#include <catch2/catch.hpp>

#include "tests/server/analysis/captures.h"

namespace shardlens::testing {
namespace {

/// A script in which `total.item()` reads a Partial DTensor.
Capture reading_a_partial(const std::string& text) {
  return capture_of(text, [](TraceBuilder& run, Id mesh) {
    run.at("total.item()");
    run.enter({.name = "aten.item.default", .kind = Call::Kind::kRead},
              {run.dtensor("f32[1]", mesh, "P(sum)")});
    run.leave({});
  });
}

Lines rules_in(const std::string& text, const Settings& settings = {}) {
  Lines rules;
  for (const Diagnostic& found : analyze(reading_a_partial(text), settings).diagnostics) {
    rules.push_back(found.rule);
  }
  return rules;
}

TEST_CASE("a comment hides the rules that it names on its statement") {
  const std::string text = GENERATE(as<std::string>(),  //
                                    "total.item()  # shardlens: ignore[partial-escape] why\n",
                                    "total.item()  # noqa  #shardlens:ignore\n",
                                    "# shardlens: ignore[partial-escape]\n\ntotal.item()\n",
                                    "f(\n  total.item()\n)  # shardlens: ignore[partial-escape]\n");
  CHECK(rules_in(text).empty());
}

TEST_CASE("a comment that hides nothing is reported, and a string is no comment") {
  CHECK(rules_in("total.item()  # shardlens: ignore[bad-view]\n") ==
        Lines{"partial-escape", "unused-suppression"});
  CHECK(rules_in("total.item()\nx = 1  # shardlens: ignore[partial-escape]\n") ==
        Lines{"partial-escape", "unused-suppression"});
  CHECK(rules_in("total.item(), '# shardlens: ignore'\n") == Lines{"partial-escape"});
  // No run of Dynamo has shown that there is no break.
  CHECK(rules_in("total.item()  # shardlens: ignore[graph-break, partial-escape]\n").empty());
}

TEST_CASE("a misspelled rule gets the right name as its fix") {
  const Capture capture = reading_a_partial("total.item()  # shardlens: ignore[partial-escap]\n");
  const std::vector<Diagnostic> found = analyze(capture, {}).diagnostics;
  REQUIRE(found.size() == 2);
  CHECK(found[1].fixes.at(0).edits.at(0).replacement == "partial-escape");
}

TEST_CASE("the configuration changes a rule's severity, or turns it off") {
  const Capture capture = reading_a_partial("total.item()\n");
  CHECK(findings_in(capture).at(0).starts_with("1: warning"));
  CHECK(findings_in(capture, {.severities = {{"partial-escape", Severity::kError}}})
            .at(0)
            .starts_with("1: error"));
  CHECK(findings_in(capture, {.severities = {{"partial-escape", std::nullopt}}}).empty());
}

}  // namespace
}  // namespace shardlens::testing
