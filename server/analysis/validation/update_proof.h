#pragma once

#include <optional>
#include <vector>

#include "server/analysis/validation/replicas.h"
#include "server/analysis/validation/report.h"

namespace shardlens::validation {

/// For a script that cannot be compared on one rank, and whose `modules` have the right gradients
/// after backward: what keeps the updates from following from those. `values` must hold the
/// `pieces_of_modules`.
std::optional<Gap> gap_in_updates(const Ranks& ranks, const std::vector<ModuleOnRanks>& modules,
                                  const Values& values, bool is_pipeline);

}  // namespace shardlens::validation
