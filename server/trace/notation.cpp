#include "server/trace/notation.h"

#include <array>
#include <cmath>
#include <cstddef>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/trace/spellings.h"

namespace shardlens {

std::string spell_shape(const TensorType& type) {
  std::string text = type.dtype + '[';
  for (std::size_t dim = 0; dim < type.shape.size(); ++dim) {
    const bool symbolic = dim < type.symbols.size() && !type.symbols[dim].empty();
    text += dim == 0 ? "" : ", ";
    text += symbolic ? type.symbols[dim] : std::to_string(type.shape[dim]);
  }
  return text + ']';
}

std::string spell_placements(const TensorType& type) {
  std::string text;
  for (const Placement& placement : type.placements) {
    text += placement.text;
  }
  return text;
}

std::string spell_type(const TensorType& type) {
  if (!type.is_dtensor()) {
    return spell_shape(type);
  }
  return fmt::format("DTensor({}, {})", spell_shape(type), spell_placements(type));
}

std::string spell_placements_on_axes(const Trace& trace, const TensorType& type) {
  std::string text;
  for (std::size_t axis = 0; axis < type.placements.size(); ++axis) {
    text += fmt::format("{}{} on {}", axis == 0 ? "" : ", ", type.placements[axis].text,
                        trace.meshes[type.mesh].names[axis]);
  }
  return text;
}

std::string spell_long(const Placement& placement) {
  if (placement.kind == Placement::Kind::kReplicate) {
    return "Replicate()";
  }
  if (placement.kind == Placement::Kind::kPartial) {
    return fmt::format("Partial({})", placement.reduce);
  }
  if (placement.split_factor > 1) {
    return fmt::format("_StridedShard({}, split_factor={})", placement.dim, placement.split_factor);
  }
  return fmt::format("Shard({})", placement.dim);
}

std::string spell_mesh(const Mesh& mesh) {
  std::string text = "(";
  for (std::size_t axis = 0; axis < mesh.shape.size(); ++axis) {
    text += fmt::format("{}{}={}", axis == 0 ? "" : ", ", mesh.names[axis], mesh.shape[axis]);
  }
  return text + ')';
}

std::string spell_group(const Group& group) {
  return group.label.empty() ? spell_bare_group(group) : group.label;
}

std::string spell_bare_group(const Group& group) {
  constexpr std::size_t kMostListed = 8;
  if (!group.name.empty()) {
    return group.name;
  }
  const std::vector<int>& ranks = group.ranks;
  if (ranks.size() > kMostListed) {
    return fmt::format("ranks {},{},...,{}", ranks[0], ranks[1], ranks.back());
  }
  return fmt::format("{} {}", ranks.size() == 1 ? "rank" : "ranks", fmt::join(ranks, ","));
}

std::string spell_bytes(std::int64_t bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
  constexpr double kStep = 1024;
  const auto to_tenths = [](double number) { return std::round(number * 10) / 10; };
  auto amount = static_cast<double>(bytes);
  std::size_t unit = 0;
  while (std::abs(to_tenths(amount)) >= kStep && unit + 1 < kUnits.size()) {
    amount /= kStep;
    ++unit;
  }
  return fmt::format("{:g} {}", to_tenths(amount), kUnits.at(unit));
}

std::string_view spell(CollectiveKind kind) {
  return kCollectiveNames.at(static_cast<std::size_t>(kind));
}

std::string_view spell(Phase phase) { return kPhaseNames.at(static_cast<std::size_t>(phase)); }

}  // namespace shardlens
