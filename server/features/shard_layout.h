#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "server/trace/tensor_type.h"

namespace shardlens {

/// The indices from `begin` up to, and without, `end`.
struct Interval {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  bool operator==(const Interval&) const = default;
};

/// The indices of one dimension that some ranks hold.
struct ShardPiece {
  std::vector<int> coordinate;  ///< On the dimension's `axes`.
  /// In the order of the local tensor. Several for a strided shard, none for an empty one.
  std::vector<Interval> intervals;
};

/// How one dimension of a tensor is cut.
struct DimensionLayout {
  std::int64_t size = 0;
  std::vector<int> axes;           ///< The mesh axes that cut it; empty when it is whole.
  std::vector<ShardPiece> pieces;  ///< For each coordinate on `axes`, the last axis fastest.
};

/// Which slice of a DTensor each mesh coordinate holds, with an entry for each dimension: a rank
/// holds, in every dimension, the piece with its coordinates. It follows `torch.chunk`, as DTensor
/// does, so the last pieces of an uneven dimension are short or empty.
std::vector<DimensionLayout> shard_layout(const TensorType& type, const Mesh& mesh);

/// The indices of `dimension` that the rank at `coordinate` (one entry for each mesh axis) holds.
std::vector<Interval> shard_intervals(const TensorType& type, const Mesh& mesh, int dimension,
                                      std::span<const int> coordinate);

/// The shape of that rank's local tensor.
std::vector<std::int64_t> shard_shape(const TensorType& type, const Mesh& mesh,
                                      std::span<const int> coordinate);

struct ShardSizes {
  std::int64_t smallest = 0;
  std::int64_t largest = 0;
};

/// The bytes of the local tensors of all ranks.
ShardSizes shard_bytes(const TensorType& type, const Mesh& mesh);

}  // namespace shardlens
