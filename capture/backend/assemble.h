#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "backend/compare.h"
#include "backend/message.h"

namespace shardlens::backend {

/// How a value lies on one axis of a mesh.
struct Axis {
  enum class Kind : std::uint8_t { kReplicate, kShard, kPartial };

  Kind kind = Kind::kReplicate;
  std::int64_t size = 1;
  std::int64_t dim = 0;           ///< Of a shard.
  std::int64_t split_factor = 1;  ///< Above 1 for a strided shard.
  std::string reduce;             ///< Of a partial value; "norm" has an `order`.
  double order = 0;
};

/// Two pieces that are declared to be replicas and are not equal.
struct UnequalReplicas {
  std::int64_t axis = 0;
  std::int64_t piece = 0;  ///< Holds what the comparison found.
  std::int64_t first = 0;  ///< Holds what it expected.
  Comparison comparison;
};

struct Assembled {
  at::Tensor value;  ///< Made of the first of each set of replicas.
  std::optional<UnequalReplicas> unequal;
  double replica_error = 0;  ///< The largest one.
  /// The size of the partial terms over that of their sum: by how much their rounding counts more.
  double cancellation = 1;
};

Axis read_axis(Message& message);

/// Puts a full value together from the ranks' `pieces`, which stand in the mesh's order. Throws
/// when their shapes do not fit.
Assembled assemble(const std::vector<Axis>& axes, const std::vector<at::Tensor>& pieces);

}  // namespace shardlens::backend
