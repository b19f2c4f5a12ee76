#pragma once

#include <cstdint>
#include <vector>

#include "server/analysis/sources.h"
#include "server/trace/trace.h"

namespace shardlens {

/// A point that the ranks do not get past: a cycle in the graph of who waits for whom, a call that
/// never comes, or calls that meet and do not fit together.
struct Disagreement {
  enum class Kind : std::uint8_t {
    kMissing,    ///< The second rank never makes the call.
    kRepeats,    ///< It has fewer iterations of a loop, which the simulation left early.
    kOperation,  ///< It waits in another kind of collective.
    kCycle,      ///< It waits in a call of its own, and so on around a cycle.
    kPayload,    ///< Size or dtype.
    kSplits,     ///< The first sends another size in an all-to-all than the second expects.
    kTag,        ///< NCCL pairs a send with a receive that the tags meant for another.
    kReduction,
    kRoot,
  };

  struct Side {
    const Trace* trace = nullptr;
    Id op = kNone;    ///< The collective in which it stands; kNone when it runs to its end.
    int repeats = 0;  ///< For `kRepeats`, the loop's length.
  };

  Kind kind = Kind::kMissing;
  Side first;  ///< The rank whose call is out of line, as far as that can be told. It has an op.
  Side second;
  std::vector<Side> others;  ///< Where the other ranks stand that are held up by it.
};

/// Replays the ranks' calls under their backends' rules (replay.h). What only follows from another
/// disagreement is none, and neither is a call that is missing from a rank that did not finish.
std::vector<Disagreement> find_disagreements(const std::vector<const Trace*>& ranks,
                                             const Sources& sources);

}  // namespace shardlens
