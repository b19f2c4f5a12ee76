#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "server/trace/call.h"

namespace shardlens::variance {

/// Operators that treat dimensions and sums alike.
enum class Family : std::uint8_t {
  kOther,
  kCustom,  ///< Not PyTorch's: it may do anything, even communicate.
  kCopy,
  kAssign,  ///< Overwrites its first input with its second.
  kReshape,
  kPermute,
  kExpand,
  kSlice,   ///< Keeps all dimensions.
  kSelect,  ///< Drops one.
  kIndex,
  kEmbedding,
  kConcat,
  kUnslice,  ///< The backward of a slice.
  kAdd,
  kMultiply,
  kDivide,
  kPointwise,  ///< Broadcasts, and is not known to be nonlinear.
  kNonlinear,
  kSum,
  kStatistic,  ///< A reduction that is not linear.
  kLoss,
  kProduct,
  kAffine,        ///< A product with a bias.
  kNormBackward,  ///< Gives the gradients of weights over the last dimensions.
  kChannelBackward,
  kEmbeddingBackward,
};

/// What the analysis knows about a call, worked out once for all its ops.
struct Operator {
  std::string_view name;  ///< Without namespace, overload, `_foreach_` and final underscore.
  Family family = Family::kOther;
  bool elementwise_lists = false;  ///< `_foreach_` or fused: one call for each item of its lists.
  bool draws = false;              ///< Its result depends on a generator.
  bool adds_constant = false;      ///< A plain number that is larger than an epsilon.
  std::vector<int> reads;          ///< The inputs whose numbers matter.
  std::optional<double> factor;    ///< The plain number that it multiplies by.
};

/// Refers to `call`.
Operator classify(const Call& call);

/// Whether the family only moves, adds or scales numbers.
bool is_rearrangement(Family family);

/// The argument called `name`; null when it was left to its default.
const Argument* find_argument(const Call& call, std::string_view name);
/// A dimension argument of a tensor with `rank` dimensions, counted from the front.
int dim_argument(const Call& call, std::string_view name, int rank, int otherwise = 0);

}  // namespace shardlens::variance
