#pragma once

#include <set>

#include "server/trace/trace.h"

namespace shardlens {

/// Up to this world size, every rank runs.
inline constexpr int kAllRanksUpTo = 8;

/// The ranks worth recording, given the trace of one: all up to 8; else the first and the last of
/// the world and of each of its groups, and every stage of a pipeline.
[[nodiscard]] std::set<int> ranks_that_can_differ(const Trace& trace, int world_size);

/// The ranks that did not run, and for want of whose values this rank's run may have failed.
[[nodiscard]] std::set<int> ranks_lacking(const Trace& trace);

}  // namespace shardlens
