#include "server/analysis/validation/sharding.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace shardlens::validation {
namespace {

std::int64_t divide_up(std::int64_t size, std::int64_t parts) { return (size + parts - 1) / parts; }

std::optional<Shape> joined_shards(const Axis& axis, std::vector<Shape> shards) {
  // A rank that gets nothing of an uneven split may hold an empty tensor of any shape.
  const auto is_empty = [](const Shape& shard) { return elements_of(shard) == 0; };
  if (!std::ranges::all_of(shards, is_empty)) std::erase_if(shards, is_empty);
  const Shape first = shards.front();
  if (std::cmp_greater_equal(axis.dim, first.size())) return std::nullopt;
  Shape whole = first;
  whole[axis.dim] = 0;
  for (Shape& shard : shards) {
    if (shard.size() != first.size()) return std::nullopt;
    const std::int64_t length = std::exchange(shard[axis.dim], first[axis.dim]);
    const bool is_even = length == first[axis.dim] && length % axis.split_factor == 0;
    if (shard != first || (axis.split_factor > 1 && !is_even)) return std::nullopt;
    whole[axis.dim] += length;
  }
  return whole;
}

}  // namespace

Sharding Sharding::plain(std::vector<int> ranks, Placement::Kind kind, int dim,
                         std::string reduce) {
  const Axis axis{kind, static_cast<int>(ranks.size()), dim, 1, std::move(reduce)};
  return {.ranks = std::move(ranks), .axis_names = {""}, .axes = {axis}};
}

bool Sharding::has(Placement::Kind kind) const {
  return std::ranges::count(axes, kind, &Axis::kind) > 0;
}

int Sharding::owner(Shape element) const {
  Shape sizes = shape;
  std::int64_t position = 0;
  for (const Axis& axis : axes) {
    std::int64_t part = 0;
    if (axis.kind == Placement::Kind::kShard && !element.empty()) {
      std::int64_t& index = element.at(axis.dim);
      const std::int64_t strip = divide_up(sizes.at(axis.dim), axis.split_factor);
      const std::int64_t length = divide_up(strip, axis.size);
      part = index % strip / length;
      index = (index / strip * length) + (index % strip % length);
      sizes[axis.dim] = std::min(length, strip - (part * length)) * axis.split_factor;
    }
    position = (position * axis.size) + part;
  }
  return ranks.at(position);
}

std::optional<Shape> assembled_shape(std::span<const Axis> axes, std::span<const Shape> pieces) {
  if (axes.empty()) return pieces.front();
  const Axis& axis = axes.front();
  const std::size_t step = pieces.size() / axis.size;
  std::vector<Shape> parts;
  for (std::size_t first = 0; first < pieces.size(); first += step) {
    auto part = assembled_shape(axes.subspan(1), pieces.subspan(first, step));
    if (!part) return std::nullopt;
    parts.push_back(std::move(*part));
  }
  if (parts.size() == 1) return parts.front();
  if (axis.kind == Placement::Kind::kShard) return joined_shards(axis, std::move(parts));
  if (std::ranges::count(parts, parts.front()) != axis.size) return std::nullopt;
  return parts.front();
}

std::int64_t elements_of(const Shape& shape) {
  return std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

std::string spell_shape(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

}  // namespace shardlens::validation
