#include "server/analysis/uneven.h"

#include <cstddef>

namespace shardlens {

std::optional<UnevenSplit> uneven_split(const Trace& trace, const TensorType& type) {
  for (int dim = 0; dim < std::ssize(type.shape) && type.is_dtensor(); ++dim) {
    const Mesh& mesh = trace.meshes[type.mesh];
    UnevenSplit split{.dim = dim, .size = type.shape[dim]};
    for (std::size_t axis = 0; axis < type.placements.size(); ++axis) {
      const Placement& placement = type.placements[axis];
      if (placement.kind == Placement::Kind::kShard && placement.dim == dim &&
          mesh.shape[axis] > 1) {
        split.axis += (split.axis.empty() ? "" : "×") + mesh.names[axis];
        split.ranks *= mesh.shape[axis];
      }
    }
    if (split.size % split.ranks != 0) {
      return split;
    }
  }
  return std::nullopt;
}

}  // namespace shardlens
