#pragma once

#include <cstdint>
#include <map>

#include "server/analysis/estimate/step.h"

namespace shardlens::estimate {

/// A part of an all-reduce of DDP.
struct Bucket {
  Id collective = kNone;  ///< The op.
  std::int64_t bytes = 0;
};

/// In its first step DDP reduces all gradients at once, and only then forms the buckets that later
/// steps overlap with the backward pass. These are the buckets of the default size, by the op after
/// which each would start: the all-reduce itself for the last. Empty if the step is a later one.
std::map<Id, Bucket> later_buckets(const Step& step);

}  // namespace shardlens::estimate
