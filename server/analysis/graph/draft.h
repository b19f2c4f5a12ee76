#pragma once

#include <memory>
#include <vector>

#include "server/analysis/graph/extent.h"
#include "server/analysis/graph/graph.h"

/// The steps of `build_graph`, in their order.
namespace shardlens::graph {

/// A graph that still knows which of the trace's values its tensors are.
struct Draft {
  Graph graph;
  Extent extent;
  std::vector<Id> tensor_of;  ///< By value; kNone for one that is not in the graph.
  std::vector<Id> escaping;   ///< Tensors that ops outside the graph read.
};

/// Makes nodes of the ops at one level, and the outputs. Ops that change nothing (a detach, a view
/// of the same shape, a redistribution to the same placement) make no node; at DTensor level
/// neither does a view that undoes another.
Draft lower(const std::shared_ptr<const Trace>& trace, const Extent& extent, Level level);

/// Lists a model's output that backward starts from once: as a loss if it is a single number.
void drop_repeated_roots(Graph& graph);

/// Keeps what communicates, is read by Python, or leads to an output or a change of an input.
void remove_dead_nodes(Draft& draft);

/// Lists the tensors that no node defines: for an exported graph in the order of its signature.
void list_inputs(Draft& draft);

/// Gives each tensor a name that is unique in its layer and the layers around that.
void name_tensors(Draft& draft);

/// Lists what forward computes and backward reads.
void list_saved(Graph& graph);

/// Keeps the nodes and ports of one phase.
void keep_phase(Graph& graph, Phase phase);

}  // namespace shardlens::graph
