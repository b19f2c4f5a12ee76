#pragma once

#include <vector>

#include "server/trace/trace.h"

namespace shardlens {

/// The DTensor behind a plain tensor.
struct ShardSource {
  Id to_local = kNone;    ///< The op that unwrapped it; kNone when there is no such DTensor.
  bool is_shard = false;  ///< The tensor is that op's result; else it is computed from it.
};

/// Follows the results of `to_local` through the ops on plain tensors, in the order of time.
/// A collective ends the trail, since its result is no longer one rank's part.
class ShardSources {
 public:
  explicit ShardSources(const Trace& trace);

  /// The source of `value` when `before` ops had begun. `before` must not decrease between calls.
  ShardSource at(Id value, Id before);

 private:
  void follow(Id op);
  [[nodiscard]] ShardSource inherited(const Op& op) const;

  const Trace& trace_;
  std::vector<ShardSource> sources_;  ///< By value.
  Id followed_ = 0;
};

}  // namespace shardlens
