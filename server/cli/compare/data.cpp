#include <algorithm>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "server/cli/compare/formats.h"
#include "server/cli/output/escape.h"

namespace shardlens::cli {

std::string render_ranking_json(const std::vector<ComparedRun>& runs) {
  using Json = nlohmann::ordered_json;
  Json root = {{"version", 1},
               {"complete", std::ranges::all_of(runs, &ComparedRun::is_complete)},
               {"runs", Json::array()}};
  for (const ComparedRun& run : runs) {
    Json values = Json::object();
    for (const auto& [name, value] : run.values) values[name] = value;
    const auto speed = [&](SpeedUnit unit) {
      return speed_of(run, unit) > 0 ? Json(speed_of(run, unit)) : Json();
    };
    root["runs"].push_back({{"values", values},
                            {"world_size", run.world_size},
                            {"estimate", Json::parse(run.estimate)},
                            {"samples_per_second", speed(SpeedUnit::kSamples)},
                            {"tokens_per_second", speed(SpeedUnit::kTokens)},
                            {"reason", run.reason.empty() ? Json() : Json(run.reason)}});
  }
  return root.dump(2, ' ', true, Json::error_handler_t::replace) + '\n';
}

std::string render_ranking_csv(const std::vector<ComparedRun>& runs) {
  std::string text;
  for (const auto& [name, value] : runs.front().values) text += escape_csv(name) + ',';
  text +=
      "world_size,fits,samples_per_second,tokens_per_second,step_seconds,mfu,"
      "exposed_communication_seconds,reserved_bytes,reason\n";
  for (const ComparedRun& run : runs) {
    for (const auto& [name, value] : run.values) text += escape_csv(value) + ',';
    const auto speed = [&](SpeedUnit unit) {
      return speed_of(run, unit) > 0 ? fmt::format("{:.6g}", speed_of(run, unit)) : "";
    };
    const auto& figures = run.figures;
    text += fmt::format("{},{},{}\n", run.world_size,
                        figures ? fmt::format("{},{},{},{:.6g},{:.4f},{:.6g},{}", figures->fits,
                                              speed(SpeedUnit::kSamples), speed(SpeedUnit::kTokens),
                                              figures->step_seconds, figures->mfu,
                                              figures->exposed_seconds, figures->reserved)
                                : ",,,,,,",
                        escape_csv(run.reason));
  }
  return text;
}

}  // namespace shardlens::cli
