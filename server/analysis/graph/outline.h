#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "server/analysis/graph/graph.h"

namespace shardlens::graph {

struct Totals {
  int nodes = 0;
  int collectives = 0;  ///< A bucket counts once.
  std::int64_t bytes = 0;
};

/// A run of nodes that belong to one phase, module or region.
struct Section {
  enum class Kind : std::uint8_t { kPhase, kModule, kRegion };

  Kind kind = Kind::kPhase;
  Id id = kNone;  ///< The module or region.
  Id begin = 0;   ///< Nodes.
  Id end = 0;
  /// The earlier sibling that does just the same to tensors of the same types, if there is one.
  Id same_as = kNone;
  std::vector<Section> children;  ///< In order. The nodes between them are the section's own.
};

/// The phases, with modules and regions nested as they ran, and with `fold` repeated layers marked.
std::vector<Section> outline(const Graph& graph, bool fold = true);

Totals totals_of(const Graph& graph, Id begin, Id end);

/// Collectives of one kind on one axis in one phase.
struct CollectiveTotal {
  Phase phase = Phase::kForward;
  std::string axis;
  CollectiveKind kind = CollectiveKind::kBarrier;
  int count = 0;
  std::int64_t bytes = 0;
};

/// Sorted by phase, axis and kind.
std::vector<CollectiveTotal> total_collectives(const Graph& graph);

/// Whether the region is annotated for regional Inductor.
bool is_marked_for_inductor(const Region& region);

}  // namespace shardlens::graph
