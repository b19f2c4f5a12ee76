#include "server/analysis/uneven.h"

#include <cstddef>
#include <vector>

namespace shardlens {
namespace {

/// As `torch.chunk` splits, each axis dividing the pieces that the one before it left.
std::map<std::int64_t, std::int64_t> count_shards(std::int64_t size,
                                                  const std::vector<std::int64_t>& axes) {
  std::map<std::int64_t, std::int64_t> shards = {{size, 1}};
  for (const std::int64_t ranks : axes) {
    std::map<std::int64_t, std::int64_t> finer;
    for (const auto& [whole, count] : shards) {
      const std::int64_t chunk = (whole + ranks - 1) / ranks;
      const std::int64_t full = chunk == 0 ? ranks : whole / chunk;
      finer[chunk] += count * full;
      if (full < ranks) finer[whole % chunk] += count;
      if (full + 1 < ranks) finer[0] += count * (ranks - full - 1);
    }
    shards = std::move(finer);
  }
  return shards;
}

}  // namespace

std::optional<UnevenSplit> uneven_split(const Trace& trace, const TensorType& type) {
  for (int dim = 0; dim < std::ssize(type.shape) && type.is_dtensor(); ++dim) {
    const Mesh& mesh = trace.meshes[type.mesh];
    UnevenSplit split{.dim = dim, .size = type.shape[dim]};
    std::vector<std::int64_t> order;
    std::vector<std::int64_t> strided;  // These divide last, the innermost first.
    for (std::size_t axis = 0; axis < type.placements.size(); ++axis) {
      const Placement& placement = type.placements[axis];
      if (placement.kind == Placement::Kind::kShard && placement.dim == dim &&
          mesh.shape[axis] > 1) {
        split.axis += (split.axis.empty() ? "" : "×") + mesh.names[axis];
        split.ranks *= mesh.shape[axis];
        (placement.split_factor > 1 ? strided : order).push_back(mesh.shape[axis]);
      }
    }
    if (split.size % split.ranks != 0) {
      order.insert(order.end(), strided.rbegin(), strided.rend());
      split.shards = count_shards(split.size, order);
      return split;
    }
  }
  return std::nullopt;
}

}  // namespace shardlens
