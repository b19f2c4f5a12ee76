#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "server/analysis/graph/outline.h"

namespace shardlens::cli {

/// A module or region of the trace, or with kNone the whole step.
using Scope = std::pair<graph::Section::Kind, Id>;
inline constexpr Scope kWholeStep = {graph::Section::Kind::kPhase, kNone};

/// One box of a diagram: a node of the graph, or a run of nodes that has a diagram of its own.
struct DiagramBox {
  std::vector<Id> nodes;
  std::vector<Scope> scopes;  ///< Empty for a single node; several for folded layers.
  Scope opens = kWholeStep;   ///< The first scope that does the same, which stands for them all.
  std::set<int> sources;      ///< The earlier boxes of its column whose results it reads.
  std::vector<Id> outside;    ///< The tensors that it reads from outside its column.
};

/// One stay of the step in a scope, with what FSDP fetched for it beforehand.
struct DiagramColumn {
  Phase phase = Phase::kForward;
  std::vector<DiagramBox> boxes;
};

/// The columns of each scope that can be reached from the whole step. Layers that do the same
/// share one entry, so the size does not grow with their number.
std::map<Scope, std::vector<DiagramColumn>> build_diagrams(const graph::Graph& graph);

}  // namespace shardlens::cli
