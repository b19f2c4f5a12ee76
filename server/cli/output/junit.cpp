#include <algorithm>

#include <fmt/format.h>

#include "server/analysis/rule.h"
#include "server/cli/output/escape.h"
#include "server/cli/output/formats.h"
#include "server/cli/output/summary.h"

namespace shardlens::cli {
namespace {

struct Counts {
  int tests = 0;
  int failures = 0;
  int errors = 0;

  [[nodiscard]] std::string attributes() const {
    return fmt::format(R"(tests="{}" failures="{}" errors="{}")", tests, failures, errors);
  }
};

/// A finding is a test case, which fails from `--fail-on` up. A failure of shardlens is an error.
std::string test_case(const std::string& suite, const Finding& finding, const Outcome& outcome,
                      const Places& places, Counts& counts) {
  const Diagnostic& diagnostic = finding.diagnostic;
  std::string name = diagnostic.rule.empty() ? "incomplete" : diagnostic.rule;
  std::string where;
  if (!diagnostic.location.file.empty()) {
    const Place place = places.place(diagnostic.location);
    name += " at " + places.spell(diagnostic.location);
    where = fmt::format(R"( file="{}" line="{}")", escape_markup(place.file), place.line);
  }
  std::vector<std::string> lines = describe_details(finding, outcome, places);
  lines.insert(lines.begin(), diagnostic.message);
  std::ranges::transform(lines, lines.begin(), escape_markup);
  const std::string details = fmt::format("{}", fmt::join(lines, "\n"));

  ++counts.tests;
  std::string body;
  if (diagnostic.rule.empty()) {
    ++counts.errors;
    body = fmt::format(R"(<error message="{}">{}</error>)", lines.front(), details);
  } else if (outcome.fails(diagnostic.severity)) {
    ++counts.failures;
    body = fmt::format(R"(<failure type="{}" message="{}">{}</failure>)",
                       spell(diagnostic.severity), lines.front(), details);
  } else {
    body = fmt::format("<system-out>{}: {}</system-out>", spell(diagnostic.severity), details);
  }
  return fmt::format("    <testcase classname=\"{}\" name=\"{}\"{}>\n      {}\n    </testcase>\n",
                     escape_markup(suite), escape_markup(name), where, body);
}

std::string test_suite(const std::string& name, const std::vector<Finding>& findings,
                       const Outcome& outcome, const Places& places, Counts& total) {
  Counts counts;
  std::string cases;
  for (const Finding& finding : findings)
    cases += test_case(name, finding, outcome, places, counts);
  if (cases.empty()) {
    counts.tests = 1;
    cases =
        fmt::format("    <testcase classname=\"{}\" name=\"no findings\"/>\n", escape_markup(name));
  }
  total = {total.tests + counts.tests, total.failures + counts.failures,
           total.errors + counts.errors};
  return fmt::format("  <testsuite name=\"{}\" {}>\n{}  </testsuite>\n", escape_markup(name),
                     counts.attributes(), cases);
}

}  // namespace

std::string render_junit(const Outcome& outcome, const Places& places) {
  std::vector<Finding> all = outcome.all_failures();
  for (Finding& finding : outcome.findings()) all.push_back(std::move(finding));

  Counts total;
  std::string suites;
  std::vector<Finding> own;
  std::ranges::copy_if(all, std::back_inserter(own),
                       [](const Finding& finding) { return finding.targets.empty(); });
  if (!own.empty()) suites += test_suite("shardlens", own, outcome, places, total);
  for (const TargetOutcome& target : outcome.targets) {
    own.clear();
    std::ranges::copy_if(all, std::back_inserter(own), [&](const Finding& finding) {
      return std::ranges::count(finding.targets, target.name) > 0;
    });
    suites += test_suite(target.name, own, outcome, places, total);
  }
  return fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"shardlens\" {}>\n{}"
      "</testsuites>\n",
      total.attributes(), suites);
}

}  // namespace shardlens::cli
