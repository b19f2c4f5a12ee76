#pragma once

#include <cstdint>
#include <vector>

#include "server/analysis/sources.h"
#include "server/trace/trace.h"

namespace shardlens {

/// The first point at which the collectives of two ranks do not fit together.
struct Disagreement {
  enum class Kind : std::uint8_t {
    kMissing,    ///< The second rank never makes the call.
    kRepeats,    ///< It has fewer iterations of a loop, which the simulation left early.
    kOperation,  ///< It waits in another kind of collective, or in another group.
    kCycle,      ///< It waits in a `send` or `recv` of its own, and so on around a cycle.
    kPayload,    ///< Size or dtype.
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
};

/// Compares each rank with the first recorded member of each of its groups, and sends with their
/// receives. Calls that are missing from a rank that did not finish are no disagreement.
std::vector<Disagreement> find_disagreements(const std::vector<const Trace*>& ranks,
                                             const Sources& sources);

}  // namespace shardlens
