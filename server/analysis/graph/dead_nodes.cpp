#include <algorithm>
#include <iterator>
#include <unordered_set>
#include <utility>

#include "server/analysis/graph/draft.h"

namespace shardlens::graph {
namespace {

bool has_effect(const Graph& graph, const Node& node) {
  if (node.kind == Node::Kind::kAlias) {
    return false;
  }
  const Call::Kind kind = graph.call_of(node).kind;
  return !node.collectives.empty() || kind == Call::Kind::kWait || kind == Call::Kind::kRead ||
         graph.trace->ops[node.op].failed;
}

/// Without a backward pass nothing says what the result is, so all that the code held counts.
std::vector<Id> results_without_backward(const Draft& draft) {
  std::vector<Id> results;
  for (const Sighting& sighting : draft.graph.trace->sightings) {
    if (sighting.subject == Sighting::Subject::kValue && draft.tensor_of[sighting.id] != kNone) {
      results.push_back(draft.tensor_of[sighting.id]);
    }
  }
  if (!draft.graph.nodes.empty()) {
    std::ranges::copy(draft.graph.nodes.back().outputs, std::back_inserter(results));
  }
  return results;
}

}  // namespace

void remove_dead_nodes(Draft& draft) {
  Graph& graph = draft.graph;
  std::vector<bool> needed(graph.tensors.size());
  std::unordered_set<Id> needed_storages;
  const auto need = [&](Id tensor) {
    if (!needed[tensor]) {
      needed[tensor] = true;
      needed_storages.insert(graph.tensors[tensor].storage);
    }
  };
  for (const Port& port : graph.outputs) {
    need(port.tensor);
  }
  std::ranges::for_each(draft.escaping, need);
  if (!draft.extent.exported &&
      (!graph.has_backward || graph.trace->ending != Trace::Ending::kFinished)) {
    std::ranges::for_each(results_without_backward(draft), need);
  }
  for (const Tensor& tensor : graph.tensors) {
    if (tensor.producer == kNone) {
      needed_storages.insert(tensor.storage);
    }
  }

  std::vector<Node> kept;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const bool live =
        has_effect(graph, *node) ||
        std::ranges::any_of(node->outputs, [&](Id tensor) { return needed[tensor]; }) ||
        std::ranges::any_of(node->writes, [&](Id tensor) {
          return needed_storages.contains(graph.tensors[tensor].storage);
        });
    if (live) {
      std::ranges::for_each(node->inputs, need);
      kept.push_back(std::move(*node));
    } else if (node->kind != Node::Kind::kAlias) {
      ++graph.dead_nodes;
    }
  }
  std::ranges::reverse(kept);
  graph.nodes = std::move(kept);
  graph.relink();
}

}  // namespace shardlens::graph
