#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "server/analysis/collectives.h"
#include "server/analysis/settings.h"

namespace shardlens {

/// What collectives cost one rank.
struct Traffic {
  std::int64_t count = 0;
  std::int64_t bytes = 0;  ///< The sum of their full (gathered) sizes.
  std::int64_t moved = 0;  ///< What the rank sends or receives, by ring algorithms.
  double seconds = 0;      ///< An estimate, with no overlap with computation.

  Traffic& operator+=(const Traffic& other);
  bool operator==(const Traffic&) const = default;
};

struct AxisTraffic {
  std::string axis;
  Phase phase = Phase::kSetup;
  Traffic traffic;
};

/// The communication of one rank up to the end of the training loop.
struct Cost {
  std::vector<AxisTraffic> rows;  ///< By axis, then phase; set-up included.
  Traffic total;                  ///< Without set-up.
  int steps = 1;                  ///< How many training steps the run had; at least 1.
};

Cost estimate_cost(std::span<const CollectiveSummary> collectives, int steps,
                   const Settings& settings);

/// The cost of all `count` calls.
Traffic traffic_of(const CollectiveSummary& collective, const Settings& settings);

/// For each axis, "tp: moves 2 MiB forward, 3 MiB backward a step, about 1.2 ms".
std::vector<std::string> spell_traffic_by_axis(const Cost& cost);

}  // namespace shardlens
