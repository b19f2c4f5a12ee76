#pragma once

#include <functional>
#include <vector>

#include "server/analysis/graph/graph.h"

namespace shardlens::graph {

/// The order of a graph's nodes while a pass changes it. Nodes keep their ids until `commit`.
class Schedule {
 public:
  using Nodes = std::vector<Id>;
  using Test = std::function<bool(Id node)>;

  explicit Schedule(const Graph& graph);

  [[nodiscard]] Id position(Id node) const { return position_[node]; }
  /// Where the run of nodes begins that no phase change or fence separates from `node`.
  [[nodiscard]] Id segment(Id node) const { return segment_[node]; }
  /// The nodes that must run after `node`, directly, in their first order.
  [[nodiscard]] const Nodes& successors(Id node) const { return successors_[node]; }

  /// All that must run before `nodes` and stands at `from` or later. The search does not go on
  /// through a node for which `stop` holds, but includes it.
  [[nodiscard]] Nodes ancestors(const Nodes& nodes, Id from, const Test& stop) const;
  /// Likewise, all that must run after them and stands at `to` or earlier.
  [[nodiscard]] Nodes descendants(const Nodes& nodes, Id to, const Test& stop) const;

  /// Moves nodes, in their order, up to start at position `to`.
  void hoist(const Nodes& nodes, Id to);
  /// Moves nodes, in their order, down to end at position `to`.
  void sink(const Nodes& nodes, Id to);

  /// Puts the graph's nodes in the new order, without `dropped`. A node that has moved is listed
  /// under the module and region of its neighbour.
  void commit(Graph& graph, const Nodes& dropped = {}) const;

 private:
  void find_dependencies(const Graph& graph);
  void move(const Nodes& nodes, Id first, Id last, bool to_front);

  Nodes order_;
  Nodes position_;
  Nodes segment_;
  std::vector<Nodes> predecessors_;
  std::vector<Nodes> successors_;
  std::vector<bool> moved_;
};

/// Whether a node only makes, views or copies memory.
bool only_moves_data(const Graph& graph, const Node& node);

}  // namespace shardlens::graph
