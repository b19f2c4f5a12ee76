#include "server/cli/report/page.h"

#include <algorithm>
#include <span>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "protocol/embedded_file.h"
#include "server/analysis/rule.h"
#include "server/cli/estimate/summary_lines.h"
#include "server/cli/output/escape.h"
#include "server/cli/output/summary.h"
#include "server/cli/report/sections.h"
#include "server/features/graph/graph_view.h"
#include "server/features/rank_costs.h"

namespace shardlens {

std::span<const EmbeddedFile> report_files();
std::span<const EmbeddedFile> graph_layout_files();

namespace cli {
namespace {

using nlohmann::json;

json related_data(const RelatedLocation& related, const Places& places) {
  return {{"place", place_data(related.location, places)}, {"message", related.message}};
}

json lanes_data(const Diagnostic& diagnostic, const Places& places) {
  json lanes = json::array();
  for (const Lane& lane : diagnostic.lanes) {
    json passed = json::array();
    for (const RelatedLocation& call : lane.passed) passed.push_back(related_data(call, places));
    lanes.push_back({{"ranks", lane.ranks},
                     {"passed", passed},
                     {"stand", related_data(lane.stand, places)},
                     {"waits", lane.waits}});
  }
  return lanes;
}

json findings_data(const std::vector<Finding>& findings, const TargetOutcome& target,
                   const Places& places) {
  json list = json::array();
  for (const Finding& finding : findings) {
    if (std::ranges::count(finding.targets, target.name) == 0) continue;
    const Diagnostic& diagnostic = finding.diagnostic;
    json related = json::array();
    for (const RelatedLocation& each : diagnostic.related) {
      related.push_back(related_data(each, places));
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
                    {"lanes", lanes_data(diagnostic, places)},
                    {"related", related}});
  }
  return list;
}

json rank_data(const TargetOutcome& target, const std::shared_ptr<const Trace>& trace,
               const RankMap& ranks, const Places& places, Parts& parts) {
  const ExpressionIndex index(trace);
  const Analysis measures = measure_rank(*trace, target.configured.settings);
  const ShownRank shown{target, index, measures, places};
  json data = {{"number", trace->rank},
               {"place", ranks.describe(trace->rank)},
               {"stages", ranks.describe_stages(trace->rank)},
               {"figures", figures_data(measures)},
               {"stopped", nullptr},
               {"source", parts.add(source_data(shown))},
               {"communication", parts.add(communication_data(shown))},
               {"memory", parts.add(memory_data(shown))},
               {"timeline", parts.add(timeline_data(shown))},
               {"shards", parts.add(shards_data(shown, parts))},
               {"graph", parts.add(graph_data(shown))}};
  if (trace->ending != Trace::Ending::kFinished) {
    const CaptureFailure cause = why_cut_short(*trace);
    data["stopped"] = related_data({cause.location, cause.message}, places);
  }
  return data;
}

json target_data(const TargetOutcome& target, const Outcome& outcome, const Places& places,
                 Parts& parts) {
  json data = {{"name", target.name},
               {"run", describe_run(target)},
               {"worldSize", target.configured.target.world_size},
               {"findings", findings_data(outcome.findings(), target, places)},
               {"failures", findings_data(outcome.all_failures(), target, places)},
               {"files", parts.add(files_data(target, places))},
               {"estimate", describe_estimate(target, &places)},
               {"pipelineAxes", json::array()},
               {"ranks", json::array()}};
  const RankMap ranks = map_ranks(target.capture);
  for (const RankAxis& axis : ranks.axes) {
    if (axis.is_pipeline)
      data["pipelineAxes"].push_back({{"size", axis.size}, {"stride", axis.stride}});
  }
  for (const auto& [rank, trace] : target.capture.ranks) {
    data["ranks"].push_back(rank_data(target, trace, ranks, places, parts));
  }
  return data;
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
  Parts parts;
  std::vector<std::string> names;
  for (const TargetOutcome& target : outcome.targets) {
    targets.push_back(target_data(target, outcome, places, parts));
    names.push_back(escape_markup(target.name));
  }
  return fmt::format(fmt::runtime(concatenate(report_files(), ".html")),
                     fmt::arg("title", fmt::format("{}", fmt::join(names, ", "))),
                     fmt::arg("version", SHARDLENS_VERSION),
                     fmt::arg("style", concatenate(report_files(), ".css")),
                     fmt::arg("data", as_script_data(targets)), fmt::arg("parts", parts.markup()),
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
