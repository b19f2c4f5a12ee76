#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "server/analysis/sources.h"
#include "server/analysis/variance/state.h"
#include "server/analysis/variance/variations.h"
#include "server/trace/trace.h"

namespace shardlens {

/// A place where the program claims something about a tensor that its history contradicts.
struct Contradiction {
  enum class Kind : std::uint8_t {
    kReplicaDiffers,    ///< `op` declares `value` replicated.
    kGradientDiffers,   ///< `op`, the backward of `to_local`, declares a gradient replicated.
    kParameterDiffers,  ///< The gradient of `value`, a parameter, is never summed; `op` made it.
    kPendingRead,       ///< Python reads `value`, a pending sum, in `op`.
    kPendingNonlinear,  ///< `op` is not linear in `value`, a pending sum.
    kPendingDeclared,   ///< `op` declares `value`, a pending sum, replicated or sharded.
    kFullTermSummed,    ///< `op` sums `value`, which has a term that every rank holds in full.
    kSummedAgain,       ///< `op` sums `value`, which every rank holds in full.
    /// `value`, a parameter whose gradient the ranks agreed on, ends up different; `op` did that.
    kUpdateDiffers,
    kEqualGradientsReduced,  ///< `op` averages gradients that are the same on all ranks.
    kShardAsWhole,           ///< `op` works along the dimension in which `value` is sharded.
    kDecidesAlone,           ///< Python reads `value`, which differs, in `op`, and branches on it.
  };

  Kind kind = Kind::kReplicaDiffers;
  const Trace* trace = nullptr;
  std::string axis;
  Id op = kNone;
  Id value = kNone;
  variance::State state;  ///< What was inferred for `value`, or for its gradient.
};

/// A plain tensor that is one rank's part of a larger one.
struct LocalShard {
  const Trace* trace = nullptr;
  Group axis;
  Id value = kNone;
  int dim = 0;
  Id cause = kNone;  ///< The op at which it, or what it was computed from, became plain.
};

struct Variance {
  /// In the order of the program, for each rank and axis. Layers repeat them.
  std::vector<Contradiction> contradictions;
  /// For ranks that raised, the shards that they had touched last, the latest first.
  std::vector<LocalShard> last_shards;
  std::vector<Variations::OnAxis> of_first_rank;
};

/// Follows, on each mesh axis, how every local tensor relates to its counterparts on the other
/// ranks; docs/analysis.md describes how. What needs a rank that is missing stays unknown.
Variance analyze_variance(const std::vector<const Trace*>& ranks, const Sources& sources);

}  // namespace shardlens
