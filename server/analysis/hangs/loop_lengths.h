#pragma once

#include <optional>

#include "server/analysis/hangs/meetings.h"
#include "server/analysis/sources.h"

namespace shardlens::hangs {

/// Ranks that agree as far as they ran still hang if a loop that communicates is longer on one.
std::optional<Disagreement> compare_loops(const Meetings::Rank& ours, const Meetings::Rank& theirs,
                                          const Sources& sources);

}  // namespace shardlens::hangs
