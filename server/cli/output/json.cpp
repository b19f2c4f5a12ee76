#include <nlohmann/json.hpp>

#include "server/analysis/rule.h"
#include "server/cli/estimate/estimate_json.h"
#include "server/cli/output/formats.h"
#include "server/cli/output/summary.h"
#include "server/trace/notation.h"

namespace shardlens::cli {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kJsonVersion = 1;

/// `object`, with the fields of a place after its own.
Json placed(Json object, const Location& location, const Places& places) {
  const Place place = places.place(location);
  object["file"] = place.file;
  object["line"] = place.line;
  object["column"] = place.column;
  object["end_line"] = place.end_line;
  object["end_column"] = place.end_column;
  return object;
}

Json json_of(const Fix& fix, const Places& places) {
  Json edits = Json::array();
  for (const TextEdit& edit : fix.edits) {
    edits.push_back(placed({{"replacement", edit.replacement}}, edit.location, places));
  }
  return {{"title", fix.title}, {"edits", edits}};
}

Json json_of(const Finding& finding, const Places& places) {
  const Diagnostic& diagnostic = finding.diagnostic;
  Json object = placed({{"rule", diagnostic.rule},
                        {"severity", spell(diagnostic.severity)},
                        {"message", diagnostic.message}},
                       diagnostic.location, places);
  object["label"] = diagnostic.label;
  object["notes"] = diagnostic.notes;
  object["help"] = diagnostic.help;
  object["url"] = diagnostic.url;
  object["related"] = Json::array();
  for (const RelatedLocation& related : diagnostic.related) {
    object["related"].push_back(placed({{"message", related.message}}, related.location, places));
  }
  object["fixes"] = Json::array();
  for (const Fix& fix : diagnostic.fixes) object["fixes"].push_back(json_of(fix, places));
  object["ranks"] = diagnostic.ranks;
  object["targets"] = finding.targets;
  return object;
}

Json json_of_failure(const Finding& failure, const Places& places) {
  const Diagnostic& diagnostic = failure.diagnostic;
  Json object = {
      {"message", diagnostic.message}, {"help", diagnostic.help}, {"targets", failure.targets}};
  return diagnostic.location.file.empty() ? object : placed(object, diagnostic.location, places);
}

Json json_of(const CollectiveSummary& collective, const TargetOutcome& target,
             const Places& places) {
  const Location& location = collective.location;
  const Place place =
      places.place(location.file.empty() ? Location{target.capture.script} : location);
  return {{"kind", spell(collective.kind)},
          {"axis", collective.axis},
          {"phase", spell(collective.phase)},
          {"after_loop", collective.after_loop},
          {"implicit", collective.implicit},
          {"count", collective.count},
          {"bytes", collective.bytes},
          {"file", place.file},
          {"line", place.line},
          {"column", place.column},
          {"module", collective.module},
          {"target", target.name}};
}

Json json_of(const TargetOutcome& target, const Places& places) {
  const Trace* trace = target.first_rank() ? target.first_rank() : target.capture.validation.get();
  Json object = {{"name", target.name},
                 {"script", places.path(target.capture.script)},
                 {"world_size", target.configured.target.world_size},
                 {"complete", target.failures().empty()},
                 {"ranks", recorded_ranks(target.capture)},
                 {"torch", trace ? trace->torch_version : ""},
                 {"steps", target.analysis.cost.steps},
                 {"peak_memory", target.analysis.memory.peak.use.total()},
                 {"estimate", estimate_json(target, places)},
                 {"remarks", target.remarks}};
  if (const auto& validation = target.validation) {
    object["validation"] = {{"backend", validation->backend},
                            {"device", validation->device},
                            {"verdict", spell(validation->summary.verdict)},
                            {"summary", validation->summary.headline},
                            {"details", validation->summary.lines},
                            {"oracles", validation->summary.oracles}};
  }
  return object;
}

}  // namespace

std::string render_json(const Outcome& outcome, const Places& places) {
  Json root = {{"version", kJsonVersion},      {"complete", outcome.complete()},
               {"diagnostics", Json::array()}, {"collectives", Json::array()},
               {"targets", Json::array()},     {"failures", Json::array()}};
  for (const Finding& finding : outcome.findings()) {
    root["diagnostics"].push_back(json_of(finding, places));
  }
  for (const TargetOutcome& target : outcome.targets) {
    root["targets"].push_back(json_of(target, places));
    for (const CollectiveSummary& collective : target.analysis.collectives) {
      root["collectives"].push_back(json_of(collective, target, places));
    }
  }
  for (const Finding& failure : outcome.all_failures()) {
    root["failures"].push_back(json_of_failure(failure, places));
  }
  // ASCII only, so that no control character reaches a terminal.
  return root.dump(2, ' ', true, Json::error_handler_t::replace) + '\n';
}

}  // namespace shardlens::cli
