#pragma once

#include <span>

#include "server/analysis/variance/operators.h"
#include "server/analysis/variance/state.h"
#include "server/trace/tensor_type.h"

namespace shardlens::variance {

struct Operand {
  Id value = kNone;
  const TensorType* type = nullptr;
  State state;
};

/// One local op that all ranks of the axis run alike.
struct Step {
  Id op = kNone;
  const Call& call;
  const Operator& known;
  std::span<const Operand> operands;  ///< Those whose numbers it reads.
  bool backward = false;
  int ranks = 1;  ///< On the axis.

  /// Whether it divides by the number of ranks.
  [[nodiscard]] bool averages() const;
};

/// The state of the op's output number `index`, without a doubt.
State transfer(const Step& step, const TensorType& output, int index);

}  // namespace shardlens::variance
