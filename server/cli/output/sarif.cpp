#include <algorithm>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "server/analysis/rule.h"
#include "server/cli/output/escape.h"
#include "server/cli/output/formats.h"
#include "server/cli/output/summary.h"

namespace shardlens::cli {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kSchema = "https://json.schemastore.org/sarif-2.1.0.json";
constexpr const char* kRootId = "%SRCROOT%";

/// SARIF reads `{0}` as a placeholder.
std::string with_doubled_braces(std::string_view text) {
  std::string doubled;
  for (const char character : text) {
    doubled.append(character == '{' || character == '}' ? 2 : 1, character);
  }
  return doubled;
}

/// SARIF reads `[a](b)` as a link even in plain text, and `blocks[0](x)` is common Python.
Json message_of(std::string_view text) {
  const bool has_link = text.find("](") != std::string_view::npos;
  std::string escaped;
  for (const char character : text) {
    if (has_link && (character == '[' || character == ']' || character == '\\')) escaped += '\\';
    escaped += character;
  }
  return {{"text", with_doubled_braces(escaped)}};
}

Json artifact_of(const Place& place) {
  if (place.file.starts_with('/')) return {{"uri", "file://" + escape_uri_path(place.file)}};
  return {{"uri", escape_uri_path(place.file)}, {"uriBaseId", kRootId}};
}

Json region_of(const Place& place) {
  return {{"startLine", place.line},
          {"startColumn", place.column},
          {"endLine", place.end_line},
          {"endColumn", place.end_column}};
}

Json location_of(const Location& location, const Places& places) {
  const Place place = places.place(location);
  return {{"physicalLocation",
           {{"artifactLocation", artifact_of(place)}, {"region", region_of(place)}}}};
}

Json fix_of(const Fix& fix, const Places& places) {
  Json changes = Json::array();
  for (const TextEdit& edit : fix.edits) {
    const Place place = places.place(edit.location);
    const Json artifact = artifact_of(place);
    auto change = std::find_if(changes.begin(), changes.end(), [&](const Json& other) {
      return other.at("artifactLocation") == artifact;
    });
    if (change == changes.end())
      change = changes.insert(change, Json{{"artifactLocation", artifact}});
    (*change)["replacements"].push_back(
        {{"deletedRegion", region_of(place)}, {"insertedContent", {{"text", edit.replacement}}}});
  }
  return {{"description", message_of(fix.title)}, {"artifactChanges", changes}};
}

/// What results and notifications have in common.
Json report_of(const Finding& finding, const Outcome& outcome, const Places& places) {
  const Diagnostic& diagnostic = finding.diagnostic;
  std::vector<std::string> lines = describe_details(finding, outcome, places);
  lines.insert(lines.begin(), diagnostic.message);
  Json report = {{"level", spell(diagnostic.severity)},
                 {"message", message_of(fmt::format("{}", fmt::join(lines, "\n")))}};
  if (!diagnostic.location.file.empty()) {
    report["locations"].push_back(location_of(diagnostic.location, places));
  }
  return report;
}

Json result_of(const Finding& finding, const Outcome& outcome, const Places& places) {
  const Diagnostic& diagnostic = finding.diagnostic;
  const auto rules = all_rules();
  Json result = {{"ruleId", diagnostic.rule}};
  if (const auto rule = std::ranges::find(rules, find_rule(diagnostic.rule)); rule != rules.end()) {
    result["ruleIndex"] = rule - rules.begin();
  }
  result.update(report_of(finding, outcome, places));
  for (const RelatedLocation& related : diagnostic.related) {
    if (related.location.file.empty()) continue;
    Json location = location_of(related.location, places);
    location["id"] = result["relatedLocations"].size() + 1;
    location["message"] = message_of(related.message);
    result["relatedLocations"].push_back(location);
  }
  for (const Fix& fix : diagnostic.fixes) {
    if (!fix.edits.empty()) result["fixes"].push_back(fix_of(fix, places));
  }
  return result;
}

Json driver() {
  Json rules = Json::array();
  for (const Rule* rule : all_rules()) {
    const std::string manual = with_doubled_braces(render_manual(*rule));
    rules.push_back({{"id", rule->name},
                     {"shortDescription", {{"text", rule->summary}}},
                     {"fullDescription", {{"text", fmt::format("Finds {}.", rule->summary)}}},
                     {"help", {{"text", manual}, {"markdown", manual}}},
                     {"defaultConfiguration", {{"level", spell(rule->severity)}}}});
  }
  return {{"name", "shardlens"}, {"semanticVersion", SHARDLENS_VERSION}, {"rules", rules}};
}

}  // namespace

std::string render_sarif(const Outcome& outcome, const Places& places) {
  Json results = Json::array();
  for (const Finding& finding : outcome.findings()) {
    results.push_back(result_of(finding, outcome, places));
  }
  Json invocation = {{"executionSuccessful", outcome.complete()}};
  for (const Finding& failure : outcome.all_failures()) {
    invocation["toolExecutionNotifications"].push_back(report_of(failure, outcome, places));
  }
  const std::string root = "file://" + escape_uri_path((places.base() / "").string());
  const Json run = {{"tool", {{"driver", driver()}}},
                    {"invocations", Json::array({invocation})},
                    {"originalUriBaseIds", {{kRootId, {{"uri", root}}}}},
                    {"columnKind", "unicodeCodePoints"},
                    {"results", results}};
  const Json log = {{"$schema", kSchema}, {"version", "2.1.0"}, {"runs", Json::array({run})}};
  return log.dump(2, ' ', true, Json::error_handler_t::replace) + '\n';
}

}  // namespace shardlens::cli
