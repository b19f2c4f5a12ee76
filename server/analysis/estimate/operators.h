#pragma once

#include <cstdint>

#include "server/trace/call.h"

namespace shardlens::estimate {

/// Operators whose CUDA kernels work alike.
enum class Family : std::uint8_t {
  kUnknown,
  kNoKernel,  ///< Views and uninitialized tensors.
  kFill,      ///< Writes its result, and reads little or nothing.
  kPointwise,
  kCopy,    ///< Pointwise, and does not read what it overwrites.
  kRandom,  ///< Pointwise, with a number drawn for each element.
  kJoin,    ///< Copies several tensors into one, or one into several or into a larger one.
  kPack,    ///< Copies all inputs but the last into a part of the last.
  kForeach,
  kReduction,
  kSoftmax,
  kSoftmaxBackward,
  kLogSoftmaxBackward,
  kNorm,
  kNormBackward,
  kGather,   ///< Reads as much as it returns.
  kScatter,  ///< Updates as much of its first input as the other inputs hold.
  kWindow,   ///< Pooling, resampling and scans.
  kSort,
  kSelection,  ///< The host waits for it, to learn the size of its result.
  kProduct,
  kBiasedProduct,  ///< The factors follow a first input that is added.
  kConvolution,
  kConvolutionBackward,
  kFlashAttention,
  kCudnnAttention,
  kEfficientAttention,
  kFlexAttention,
};

struct Operator {
  Family family = Family::kUnknown;
  bool is_backward = false;  ///< Of attention.
};

Operator classify(const Call& call);

/// Whether Inductor generates the code of such an operator, and so can fuse it with its neighbours.
bool is_fusible(Family family);

}  // namespace shardlens::estimate
