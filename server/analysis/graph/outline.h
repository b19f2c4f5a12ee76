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
  /// A module's path, or its class if it is a root; "forward", or "forward 2" among several.
  std::string name;
  Id begin = 0;  ///< Nodes.
  Id end = 0;
  /// Shared by sections that do just the same to tensors of the same types, such as layers.
  Id kin = kNone;
  bool is_machinery = false;      ///< All its nodes are the work of FSDP or DDP.
  std::string same_as;            ///< What it repeats, once it is folded; else empty.
  std::vector<Section> children;  ///< In order. The nodes between them are the section's own.
};

/// The phases, with modules and regions nested as they ran.
std::vector<Section> outline(const Graph& graph);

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
