#include <nlohmann/json.hpp>

#include "server/cli/report/sections.h"
#include "server/trace/notation.h"

namespace shardlens::cli {

nlohmann::json communication_data(const TargetOutcome& target, const Places& places) {
  nlohmann::json rows = nlohmann::json::array();
  for (const CollectiveSummary& collective : target.analysis.collectives) {
    const Traffic traffic = traffic_of(collective, target.configured.settings);
    rows.push_back({{"phase", spell_time(collective)},
                    {"in_step", collective.is_in_step()},
                    {"axis", collective.axis},
                    {"ranks", collective.group_size},
                    {"kind", spell(collective.kind)},
                    {"implicit", collective.implicit},
                    {"module", collective.module},
                    {"agent", collective.agent},
                    {"place", place_data(collective.location, places)},
                    {"each", collective.bytes},
                    {"count", traffic.count},
                    {"bytes", traffic.bytes},
                    {"moved", traffic.moved},
                    {"seconds", traffic.seconds}});
  }
  return {{"steps", target.analysis.cost.steps}, {"rows", rows}};
}

}  // namespace shardlens::cli
