#pragma once

#include <vector>

#include "server/analysis/validation/replicas.h"
#include "server/analysis/validation/results.h"

namespace shardlens::validation {

/// For a script that cannot be compared on one rank, and whose `modules` have the right gradients
/// after backward: whether the updates follow from those. It has a gap or a
/// divergence if not. `values` must hold the
/// `pieces_of_modules`.
Judgement judge_updates(const Ranks& ranks, const std::vector<ModuleOnRanks>& modules,
                        const Values& values, bool is_pipeline);

}  // namespace shardlens::validation
