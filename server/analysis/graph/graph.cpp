#include "server/analysis/graph/graph.h"

#include <iterator>
#include <utility>

#include "server/analysis/graph/draft.h"

namespace shardlens::graph {
namespace {

Graph build(const std::shared_ptr<const Trace>& trace, const Extent& extent, Level level) {
  Draft draft = lower(trace, extent, level);
  drop_repeated_roots(draft.graph);
  remove_dead_nodes(draft);
  list_inputs(draft);
  name_tensors(draft);
  return std::move(draft.graph);
}

}  // namespace

Graph build_graph(const std::shared_ptr<const Trace>& trace, Level level, Part part) {
  const std::vector<Extent> joint = exported_extents(*trace, "joint");
  const std::vector<Extent> partitioned = exported_extents(*trace, "partitioned");
  const bool by_partitioner = part != Part::kJoint && !partitioned.empty();
  Graph graph = build(trace,
                      by_partitioner  ? partitioned.front()
                      : joint.empty() ? recorded_extent(*trace)
                                      : joint.front(),
                      level);
  // What an exported graph saves is open until the partitioner has chosen.
  if (by_partitioner || partitioned.empty()) {
    list_saved(graph);
  }
  if (part != Part::kJoint) {
    keep_phase(graph, part == Part::kForward ? Phase::kForward : Phase::kBackward);
  }
  return graph;
}

std::vector<Graph> build_subgraphs(const std::shared_ptr<const Trace>& trace) {
  std::vector<Graph> graphs;
  for (const Extent& extent : exported_extents(*trace, "subgraph")) {
    graphs.push_back(build(trace, extent, Level::kLocal));
    graphs.back().name = extent.name;
  }
  return graphs;
}

std::int64_t Graph::bytes_of(const Node& node) const {
  std::int64_t bytes = 0;
  for (const Id op : node.collectives) {
    bytes += collective(op).bytes;
  }
  return bytes;
}

std::string Graph::qualified_name(Id tensor) const {
  const Tensor& named = tensors[tensor];
  return named.layer == kNone ? named.name : trace->modules[named.layer].path + '.' + named.name;
}

void Graph::relink() {
  for (Tensor& tensor : tensors) {
    tensor.producer = kNone;
  }
  for (Id index = 0; index < std::ssize(nodes); ++index) {
    for (const Id output : nodes[index].outputs) {
      tensors[output].producer = index;
    }
  }
}

}  // namespace shardlens::graph
