#pragma once

#include <vector>

#include "server/analysis/sources.h"
#include "server/analysis/validation/replicas.h"
#include "server/analysis/validation/results.h"

namespace shardlens::validation {

/// The comparison `unsharded`: chooses the references, and weighs what they say. A module is right
/// if any way of building its unsharded form agrees with it. With `has_reference`, the target's
/// `reference` is the only one. `values` must hold `pieces_of_modules`.
std::vector<Judgement> compare_with_unsharded(const Ranks& ranks,
                                              const std::vector<ModuleOnRanks>& modules,
                                              const Values& values, const Sources& sources,
                                              bool has_reference);

}  // namespace shardlens::validation
