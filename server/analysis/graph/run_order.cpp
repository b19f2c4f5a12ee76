#include "server/analysis/graph/run_order.h"

#include <map>

#include <fmt/format.h>

namespace shardlens::graph {

RunOrder run_order(const Graph& graph) {
  if (graph.nodes.empty()) return {};
  std::map<std::string, int> counts;
  std::vector<std::string> labels;
  for (const Op& op : graph.trace->ops) {
    const std::string& name = graph.trace->calls[op.call].name;
    labels.push_back(op.compound ? "" : fmt::format("{}#{}", name, counts[name]++));
  }
  RunOrder order;
  for (const Node& node : graph.nodes) {
    if (node.kind == Node::Kind::kAlias) continue;
    std::vector<std::string>& ops = order.emplace_back();
    for (const Id op : node.kind == Node::Kind::kBucket ? node.collectives : std::vector{node.op}) {
      ops.push_back(labels[op]);
    }
  }
  return order;
}

}  // namespace shardlens::graph
