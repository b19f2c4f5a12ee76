#pragma once

#include <vector>

#include "server/trace/trace.h"

namespace shardlens {

/// The DTensor behind a plain tensor.
struct ShardSource {
  Id dtensor = kNone;     ///< kNone when there is none.
  Id range = kNone;       ///< The user's code that called `to_local`, if any did.
  bool is_shard = false;  ///< The tensor is its local part; else it is computed from that.
};

/// Whether a DTensor is replicated on every axis.
bool is_replicated(const TensorType& type);

/// Follows the local parts of DTensors through the ops on plain tensors, in the order of time.
/// A collective ends the trail, since its result is no longer one rank's part.
class ShardSources {
 public:
  explicit ShardSources(const Trace& trace);

  /// The source of `value` when `before` ops had begun. `before` must not decrease between calls.
  ShardSource at(Id value, Id before);

 private:
  void follow(const Op& op);
  void follow_dtensor_op(const Op& op);
  [[nodiscard]] ShardSource inherited(const Op& op) const;

  const Trace& trace_;
  std::vector<ShardSource> sources_;  ///< By value.
  Id followed_ = 0;
};

}  // namespace shardlens
