#pragma once

#include "server/analysis/variance/operators.h"
#include "server/analysis/variance/state.h"
#include "server/trace/tensor_type.h"

namespace shardlens::variance {

/// Where the sharded dimension of an input of type `from` lies in an output of type `to`. It is
/// lost when the operator mixes or drops it. Products are not handled here.
State follow_dimension(const Call& call, const Operator& known, const State& state,
                       const TensorType& from, const TensorType& to);

/// Whether a reduction of a tensor with `rank` dimensions runs over `dim`.
bool reduces_over(const Call& call, int rank, int dim);

}  // namespace shardlens::variance
