#include "server/cli/report/page.h"

#include <algorithm>
#include <span>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "protocol/embedded_file.h"
#include "server/analysis/rule.h"
#include "server/cli/output/escape.h"
#include "server/cli/output/summary.h"
#include "server/cli/report/sections.h"
#include "server/features/expression_index.h"

namespace shardlens {

std::span<const EmbeddedFile> report_files();
std::span<const EmbeddedFile> graph_layout_files();

namespace cli {
namespace {

using nlohmann::json;

json findings_data(const std::vector<Finding>& findings, const TargetOutcome& target,
                   const Places& places) {
  json list = json::array();
  for (const Finding& finding : findings) {
    if (std::ranges::count(finding.targets, target.name) == 0) continue;
    const Diagnostic& diagnostic = finding.diagnostic;
    json related = json::array();
    for (const RelatedLocation& each : diagnostic.related) {
      related.push_back({{"place", place_data(each.location, places)}, {"message", each.message}});
    }
    list.push_back({{"rule", diagnostic.rule},
                    {"severity", spell(diagnostic.severity)},
                    {"message", diagnostic.message},
                    {"place", place_data(diagnostic.location, places)},
                    {"label", diagnostic.label},
                    {"notes", diagnostic.notes},
                    {"help", diagnostic.help},
                    {"url", diagnostic.url},
                    {"ranks", spell_ranks(diagnostic.ranks)},
                    {"related", related}});
  }
  return list;
}

json target_data(const TargetOutcome& target, const Outcome& outcome, const Places& places) {
  json data = {{"name", target.name},
               {"run", describe_run(target)},
               {"findings", findings_data(outcome.findings(), target, places)},
               {"failures", findings_data(outcome.all_failures(), target, places)}};
  if (!target.first_rank()) return data;
  const ExpressionIndex index(target.capture.ranks.at(0));
  data["source"] = source_data(target, index, places);
  data["communication"] = communication_data(target, places);
  data["memory"] = memory_data(target, places);
  data["timeline"] = timeline_data(target, places);
  data["shards"] = shards_data(index);
  data["graph"] = graph_data(target, places);
  return data;
}

/// With no `<`, nothing in it can end the element that holds it.
std::string as_script_data(const json& data) {
  std::string text;
  for (const char character : data.dump(-1, ' ', true, json::error_handler_t::replace)) {
    if (character == '<') {
      text += "\\u003c";
    } else {
      text += character;
    }
  }
  return text;
}

std::string concatenate(std::span<const EmbeddedFile> files, std::string_view extension) {
  std::string text;
  for (const EmbeddedFile& file : files) {
    if (file.path.ends_with(extension)) text += file.text;
  }
  return text;
}

}  // namespace

std::string render_report(const Outcome& outcome, const Places& places) {
  json targets = json::array();
  std::vector<std::string> names;
  for (const TargetOutcome& target : outcome.targets) {
    targets.push_back(target_data(target, outcome, places));
    names.push_back(escape_markup(target.name));
  }
  return fmt::format(fmt::runtime(concatenate(report_files(), ".html")),
                     fmt::arg("title", fmt::format("{}", fmt::join(names, ", "))),
                     fmt::arg("version", SHARDLENS_VERSION),
                     fmt::arg("style", concatenate(report_files(), ".css")),
                     fmt::arg("data", as_script_data(targets)),
                     fmt::arg("layout", concatenate(graph_layout_files(), ".js")),
                     fmt::arg("script", concatenate(report_files(), ".js")));
}

json place_data(const Location& location, const Places& places) {
  if (location.file.empty()) return nullptr;
  const LineIndex& lines = places.lines(location.file);
  const auto [begin, end] = location.range;
  return {{"file", places.path(location.file)},
          {"line", begin.line},
          {"column", lines.position(begin, PositionEncoding::kUtf16).character},
          {"endLine", end.line},
          {"endColumn", lines.position(end, PositionEncoding::kUtf16).character}};
}

}  // namespace cli
}  // namespace shardlens
