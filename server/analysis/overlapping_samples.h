#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "server/trace/trace.h"

namespace shardlens {

/// Two ranks that sum their gradients, and whose batches are not disjoint.
struct Overlap {
  const Trace* trace = nullptr;
  const Fact* fact = nullptr;  ///< The `samples` of a model's call, or a `loader`.
  int other_rank = 0;
  std::size_t shared = 0, samples = 0;  ///< Both 0 when only the samplers' seeds show it.
};

/// Batches that are equal as a whole are left to the analysis of variance, since tensor-parallel
/// ranks have such. Sampling with replacement is no overlap.
std::optional<Overlap> find_overlap(const std::vector<const Trace*>& ranks);

}  // namespace shardlens
