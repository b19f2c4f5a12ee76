#include "server/analysis/graph/schedule.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <numeric>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "server/analysis/graph/stems.h"

namespace shardlens::graph {
namespace {

using Nodes = Schedule::Nodes;

/// Python, or another rank with another program, relies on what has run by then.
bool is_fence(const Graph& graph, const Node& node) {
  if (node.kind == Node::Kind::kAlias) {
    return false;
  }
  const Call& call = graph.call_of(node);
  if (call.kind == Call::Kind::kRead || graph.trace->ops[node.op].failed) {
    return true;
  }
  constexpr std::array kSymmetric{CollectiveKind::kAllGather, CollectiveKind::kAllReduce,
                                  CollectiveKind::kReduceScatter, CollectiveKind::kAllToAll};
  return call.collective &&
         std::ranges::find(kSymmetric, call.collective->kind) == kSymmetric.end();
}

Nodes reach(Nodes pending, const std::vector<Nodes>& edges, const Schedule::Test& in_window,
            const Schedule::Test& stop) {
  Nodes found;
  std::unordered_set<Id> seen;
  while (!pending.empty()) {
    const Id node = pending.back();
    pending.pop_back();
    for (const Id next : edges[node]) {
      if (in_window(next) && seen.insert(next).second) {
        found.push_back(next);
        if (!stop(next)) {
          pending.push_back(next);
        }
      }
    }
  }
  return found;
}

}  // namespace

Schedule::Schedule(const Graph& graph)
    : order_(graph.nodes.size()),
      segment_(graph.nodes.size()),
      predecessors_(graph.nodes.size()),
      successors_(graph.nodes.size()),
      moved_(graph.nodes.size()) {
  std::iota(order_.begin(), order_.end(), 0);
  position_ = order_;
  for (Id index = 1; index < std::ssize(graph.nodes); ++index) {
    const Node& previous = graph.nodes[index - 1];
    const bool begins =
        is_fence(graph, previous) || graph.phase_of(previous) != graph.phase_of(graph.nodes[index]);
    segment_[index] = begins ? index : segment_[index - 1];
  }
  find_dependencies(graph);
}

void Schedule::find_dependencies(const Graph& graph) {
  struct Accesses {
    Id writer = kNone;
    Nodes readers;  ///< Since that write.
  };
  std::unordered_map<Id, Accesses> by_storage;
  Id last_draw = kNone;
  for (Id index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    Nodes& needed = predecessors_[index];
    for (const Id input : node.inputs) {
      Accesses& accesses = by_storage[graph.tensors[input].storage];
      needed.push_back(graph.tensors[input].producer);
      needed.push_back(accesses.writer);
      accesses.readers.push_back(index);
    }
    for (const Id written : node.writes) {
      Accesses& accesses = by_storage[graph.tensors[written].storage];
      needed.insert(needed.end(), accesses.readers.begin(), accesses.readers.end());
      accesses = {.writer = index};
    }
    if (node.kind != Node::Kind::kAlias && graph.call_of(node).kind == Call::Kind::kRandom) {
      needed.push_back(std::exchange(last_draw, index));
    }
    std::erase_if(needed, [index](Id other) { return other == kNone || other == index; });
    std::ranges::sort(needed);
    needed.erase(std::unique(needed.begin(), needed.end()), needed.end());
    for (const Id other : needed) {
      successors_[other].push_back(index);
    }
  }
}

Nodes Schedule::ancestors(const Nodes& nodes, Id from, const Test& stop) const {
  return reach(nodes, predecessors_, [&](Id node) { return position_[node] >= from; }, stop);
}

Nodes Schedule::descendants(const Nodes& nodes, Id to, const Test& stop) const {
  return reach(nodes, successors_, [&](Id node) { return position_[node] <= to; }, stop);
}

void Schedule::hoist(const Nodes& nodes, Id to) {
  Id last = to - 1;
  for (const Id node : nodes) {
    last = std::max(last, position_[node]);
  }
  move(nodes, to, last, /*to_front=*/true);
}

void Schedule::sink(const Nodes& nodes, Id to) {
  Id first = to + 1;
  for (const Id node : nodes) {
    first = std::min(first, position_[node]);
  }
  move(nodes, first, to, /*to_front=*/false);
}

void Schedule::move(const Nodes& nodes, Id first, Id last, bool to_front) {
  const std::unordered_set<Id> moving(nodes.begin(), nodes.end());
  std::stable_partition(order_.begin() + first, order_.begin() + last + 1,
                        [&](Id node) { return moving.contains(node) == to_front; });
  for (Id index = first; index <= last; ++index) {
    const Id node = order_[index];
    moved_[node] = moved_[node] || (position_[node] != index && moving.contains(node));
    position_[node] = index;
  }
}

void Schedule::commit(Graph& graph, const Nodes& dropped) const {
  const std::unordered_set<Id> gone(dropped.begin(), dropped.end());
  std::vector<Node> nodes;
  for (const Id id : order_) {
    if (gone.contains(id)) {
      continue;
    }
    Node& node = graph.nodes[id];
    if (moved_[id] && !nodes.empty() && graph.phase_of(nodes.back()) == graph.phase_of(node)) {
      node.place = nodes.back().place;
    }
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
  graph.relink();
}

bool only_moves_data(const Graph& graph, const Node& node) {
  if (node.kind == Node::Kind::kAlias) {
    return true;
  }
  constexpr auto kCopies = std::to_array<std::string_view>(
      {"to_copy", "clone", "copy", "foreach_copy", "cat", "chunk_cat", "constant_pad_nd",
       "unsafe_view", "split_with_sizes_copy", "all_gather_copy_in", "convert_element_type"});
  const Call& call = graph.call_of(node);
  return call.kind == Call::Kind::kView || call.kind == Call::Kind::kFactory ||
         std::ranges::find(kCopies, operator_stem(call.name)) != kCopies.end();
}

}  // namespace shardlens::graph
