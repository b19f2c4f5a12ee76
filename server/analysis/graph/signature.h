#pragma once

#include <cstdint>
#include <vector>

#include "server/analysis/graph/graph.h"

namespace shardlens::graph {

/// Fingerprints runs of nodes. Two runs get the same one when they make the same calls, from the
/// same source, on the same types, wired the same way, in modules and regions whose names differ by
/// numbers at most.
class Signatures {
 public:
  explicit Signatures(const Graph& graph);

  [[nodiscard]] std::uint64_t of(Id begin, Id end) const;

 private:
  const Graph& graph_;
  std::vector<std::uint64_t> calls_;
  std::vector<std::uint64_t> types_;
  std::vector<std::uint64_t> contexts_;
};

}  // namespace shardlens::graph
