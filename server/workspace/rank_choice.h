#pragma once

#include <set>

#include "server/trace/trace.h"
#include "server/workspace/launcher.h"

namespace shardlens {

/// Up to this world size, every rank runs.
inline constexpr int kAllRanksUpTo = 8;

/// The ranks worth recording, given the trace of one: all up to 8; else the first and the last of
/// the world and of each of its groups, and every stage of a pipeline.
[[nodiscard]] std::set<int> ranks_that_can_differ(const Trace& trace, int world_size);

/// The ranks that did not run, and for want of whose values this rank's run may have failed.
[[nodiscard]] std::set<int> ranks_lacking(const Trace& trace);

/// The ranks that run together for `stages`, given the trace of rank 0 alone.
[[nodiscard]] std::set<int> ranks_together(const Trace& alone, const Stages& stages,
                                           int world_size);

/// The further ranks with which a run is worth repeating; none if they would be too many.
[[nodiscard]] std::set<int> ranks_to_add(const RunSpec& spec, const RunResult& result);

/// The ranks that can differ and did not run, since they were chosen before the script had shown
/// all its groups and peers. No limit applies: to leave one out would pass for a clean result.
[[nodiscard]] std::set<int> ranks_overlooked(const RunSpec& spec, const RunResult& result);

}  // namespace shardlens
