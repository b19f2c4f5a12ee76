#pragma once

#include "server/analysis/estimate/step.h"

namespace shardlens::estimate {

/// What all ranks together train on in one step.
struct GlobalBatch {
  double samples = 0;  ///< 0 if no module got a tensor.
  double tokens = 0;   ///< 0 unless the input is a matrix of integers.
};

/// The first input of the model, over all its calls in the step of a rank of the first stage, times
/// the number of data-parallel replicas.
GlobalBatch global_batch(const Step& step);

}  // namespace shardlens::estimate
