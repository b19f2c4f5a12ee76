#include "server/features/shard_layout.h"

#include <algorithm>
#include <set>
#include <utility>

namespace shardlens {
namespace {

using Intervals = std::vector<Interval>;

std::int64_t length_of(const Intervals& intervals) {
  std::int64_t length = 0;
  for (const Interval& interval : intervals) length += interval.end - interval.begin;
  return length;
}

/// Piece `index` of `torch.chunk` into `count` pieces.
Interval chunk(Interval whole, int count, int index) {
  const std::int64_t size = (whole.end - whole.begin + count - 1) / std::max(count, 1);
  return {std::min(whole.begin + (size * index), whole.end),
          std::min(whole.begin + (size * (index + 1)), whole.end)};
}

/// Appends the indices at `positions` of `held`, laid end to end.
void append_slice(const Intervals& held, Interval positions, Intervals& result) {
  std::int64_t passed = 0;
  for (const Interval& interval : held) {
    const std::int64_t shift = interval.begin - passed;
    const Interval part{std::max(interval.begin, positions.begin + shift),
                        std::min(interval.end, positions.end + shift)};
    passed += interval.end - interval.begin;
    if (part.begin >= part.end) continue;
    if (!result.empty() && result.back().end == part.begin) {
      result.back().end = part.end;
    } else {
      result.push_back(part);
    }
  }
}

/// A strided shard takes its piece from each of `split_factor` parts.
Intervals piece_of(const Intervals& held, const Placement& placement, int count, int index) {
  const Interval all{0, length_of(held)};
  Intervals piece;
  for (int part = 0; part < std::max(placement.split_factor, 1); ++part) {
    const Interval positions = chunk(all, placement.split_factor, part);
    if (positions.begin == positions.end) break;
    append_slice(held, chunk(positions, count, index), piece);
  }
  return piece;
}

bool cuts(const Placement& placement, int dimension) {
  return placement.kind == Placement::Kind::kShard && placement.dim == dimension;
}

/// Steps through the coordinates on `axes`, the last one fastest. False after the last.
bool advance(std::vector<int>& coordinate, const std::vector<int>& axes, const Mesh& mesh) {
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    if (++coordinate[*axis] < mesh.shape[*axis]) return true;
    coordinate[*axis] = 0;
  }
  return false;
}

}  // namespace

std::vector<DimensionLayout> shard_layout(const TensorType& type, const Mesh& mesh) {
  std::vector<DimensionLayout> layout;
  for (int dimension = 0; std::cmp_less(dimension, type.shape.size()); ++dimension) {
    DimensionLayout& cut = layout.emplace_back(DimensionLayout{.size = type.shape[dimension]});
    for (int axis = 0; std::cmp_less(axis, type.placements.size()); ++axis) {
      if (cuts(type.placements[axis], dimension)) cut.axes.push_back(axis);
    }
    std::vector<int> coordinate(mesh.shape.size());
    do {
      ShardPiece& piece = cut.pieces.emplace_back();
      for (const int axis : cut.axes) piece.coordinate.push_back(coordinate[axis]);
      piece.intervals = shard_intervals(type, mesh, dimension, coordinate);
    } while (advance(coordinate, cut.axes, mesh));
  }
  return layout;
}

std::vector<Interval> shard_intervals(const TensorType& type, const Mesh& mesh, int dimension,
                                      std::span<const int> coordinate) {
  Intervals held;
  if (type.shape[dimension] > 0) held.push_back({0, type.shape[dimension]});
  for (std::size_t axis = 0; axis < type.placements.size(); ++axis) {
    if (cuts(type.placements[axis], dimension)) {
      held = piece_of(held, type.placements[axis], mesh.shape[axis], coordinate[axis]);
    }
  }
  return held;
}

std::vector<std::int64_t> shard_shape(const TensorType& type, const Mesh& mesh,
                                      std::span<const int> coordinate) {
  std::vector<std::int64_t> shape;
  for (int dimension = 0; std::cmp_less(dimension, type.shape.size()); ++dimension) {
    shape.push_back(length_of(shard_intervals(type, mesh, dimension, coordinate)));
  }
  return shape;
}

ShardSizes shard_bytes(const TensorType& type, const Mesh& mesh) {
  ShardSizes bytes{type.item_bytes, type.item_bytes};
  for (int dimension = 0; std::cmp_less(dimension, type.shape.size()); ++dimension) {
    // Of the pieces of one cut, the first is the longest and the last the shortest.
    std::set<std::int64_t> lengths = {type.shape[dimension]};
    for (std::size_t axis = 0; axis < type.placements.size(); ++axis) {
      if (!cuts(type.placements[axis], dimension)) continue;
      for (const std::int64_t length : std::exchange(lengths, {})) {
        for (const int index : {0, mesh.shape[axis] - 1}) {
          lengths.insert(
              length_of(piece_of({{0, length}}, type.placements[axis], mesh.shape[axis], index)));
        }
      }
    }
    bytes.smallest *= *lengths.begin();
    bytes.largest *= *lengths.rbegin();
  }
  return bytes;
}

}  // namespace shardlens
