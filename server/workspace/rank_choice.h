#pragma once

#include <set>

#include "server/trace/trace.h"

namespace shardlens {

/// The ranks worth recording, given the trace of one: all up to 8; else the first and the last of
/// the world and of each of its groups, and every stage of a pipeline.
[[nodiscard]] std::set<int> ranks_that_can_differ(const Trace& trace, int world_size);

}  // namespace shardlens
