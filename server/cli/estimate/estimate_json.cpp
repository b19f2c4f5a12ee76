#include "server/cli/estimate/estimate_json.h"

#include <nlohmann/json.hpp>

#include "server/analysis/estimate/estimate.h"

namespace shardlens::cli {
namespace {

using Json = nlohmann::ordered_json;

Json if_known(double rate) { return rate > 0 ? Json(rate) : Json(); }

Json at_line(Json object, const Location& location, const Places& places) {
  const bool is_known = !location.file.empty();
  object["file"] = is_known ? Json(places.path(location.file)) : Json();
  object["line"] = is_known ? Json(location.range.begin.line) : Json();
  return object;
}

}  // namespace

Json estimate_json(const TargetOutcome& target, const Places& places) {
  if (!target.analysis.estimate) return nullptr;
  const Estimate& result = *target.analysis.estimate;
  const RankEstimate& highest = result.ranks.at(result.rank);
  Json object = {{"gpu", result.hardware.name},
                 {"rank", result.rank},
                 {"step_seconds", result.step_seconds},
                 {"exposed_communication_seconds", highest.exposed_seconds},
                 {"peak_memory", highest.peak_memory},
                 {"reserved_bytes", result.reservation().reserved},
                 {"fits", result.reservation().fits},
                 {"overhead_bytes", result.reservation().outside},
                 {"capacity_bytes", result.hardware.device.memory},
                 {"mfu", result.mfu},
                 {"samples_per_second", if_known(result.samples_per_second)},
                 {"tokens_per_second", if_known(result.tokens_per_second)},
                 {"unknown_operators", result.unknown_operators},
                 {"caveats", result.caveats}};
  for (std::size_t kind = 0; kind < result.kernel_seconds.size(); ++kind) {
    object["kernel_seconds"][std::string(estimate::kKernelKindNames.at(kind))] =
        result.kernel_seconds.at(kind);
  }
  for (const char* list : {"lines", "modules", "tensors", "ranks"}) object[list] = Json::array();
  for (const estimate::LineCost& line : result.lines) {
    object["lines"].push_back(at_line({{"seconds", line.seconds}}, line.location, places));
  }
  for (const estimate::ModuleMemory& module : result.modules) {
    object["modules"].push_back({{"module", module.path}, {"bytes", module.bytes}});
  }
  for (const estimate::TensorGroup& group : result.tensors) {
    object["tensors"].push_back(at_line({{"type", group.type},
                                         {"part", group.part},
                                         {"count", group.count},
                                         {"bytes", group.bytes}},
                                        group.location, places));
  }
  for (const auto& [number, rank] : result.ranks) {
    object["ranks"].push_back({{"rank", number},
                               {"exposed_communication_seconds", rank.exposed_seconds},
                               {"peak_memory", rank.peak_memory},
                               {"reserved_bytes", rank.reservation.reserved},
                               {"fits", rank.reservation.fits}});
  }
  return object;
}

}  // namespace shardlens::cli
