#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "server/trace/tensor_type.h"

namespace shardlens::validation {

using Shape = std::vector<std::int64_t>;

/// How a value lies on one axis of a mesh.
struct Axis {
  Placement::Kind kind = Placement::Kind::kReplicate;
  int size = 1;
  int dim = 0;           ///< Of a shard.
  int split_factor = 1;  ///< Above 1 for a strided shard.
  std::string reduce;    ///< Of a partial value.
  double order = 0;      ///< Of the reduction "norm".

  bool operator==(const Axis&) const = default;
};

/// How a value lies on ranks. Unlike a trace's types, it compares across ranks.
struct Sharding {
  std::vector<int> ranks;  ///< In the mesh's order.
  std::vector<std::string> axis_names;
  std::vector<Axis> axes;
  Shape shape;  ///< Of the whole.

  bool operator==(const Sharding&) const = default;

  /// One that a plain tensor may have: a single axis, and no shape yet.
  static Sharding plain(std::vector<int> ranks, Placement::Kind kind, int dim = 0,
                        std::string reduce = {});

  [[nodiscard]] bool has(Placement::Kind kind) const;
  /// A rank that holds an element of the whole.
  [[nodiscard]] int owner(Shape element) const;
};

/// The shape that pieces make up, which stand in the mesh's order. Nothing if they do not fit.
std::optional<Shape> assembled_shape(std::span<const Axis> axes, std::span<const Shape> pieces);

std::int64_t elements_of(const Shape& shape);
/// "[8, 4]".
std::string spell_shape(const Shape& shape);

}  // namespace shardlens::validation
