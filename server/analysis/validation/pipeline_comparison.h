#pragma once

#include <vector>

#include "server/analysis/validation/replicas.h"
#include "server/analysis/validation/results.h"

namespace shardlens::validation {

/// Joins stages that each agree with their unsharded module into one model: what a stage receives
/// must be another's output, and that one must go on from the gradient of this input. `values` must
/// hold the `pieces_of_modules`.
Judgement join_stages(const Ranks& ranks, const std::vector<ModuleOnRanks>& modules,
                      const Values& values);

}  // namespace shardlens::validation
