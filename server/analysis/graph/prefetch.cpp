#include <algorithm>
#include <iterator>
#include <map>

#include "server/analysis/graph/passes.h"
#include "server/analysis/graph/schedule.h"

namespace shardlens::graph {

void prefetch_all_gathers(Graph& graph) {
  Schedule schedule(graph);
  const auto is_fixed = [&](Id node) { return !only_moves_data(graph, graph.nodes[node]); };
  std::map<Id, Id> latest_in_group;
  for (Id node = 0; node < std::ssize(graph.nodes); ++node) {
    if (graph.nodes[node].collectives.empty()) {
      continue;
    }
    const Collective& call = graph.collective(graph.nodes[node].collectives.front());
    const auto previous = latest_in_group.find(call.group);
    if (call.kind == CollectiveKind::kAllGather) {
      Id target = schedule.segment(node);
      if (previous != latest_in_group.end()) {
        // Running only one ahead bounds the memory that the gathered tensors take.
        const Schedule::Nodes& users = schedule.successors(previous->second);
        const bool has_arrived =
            !users.empty() && schedule.position(users.front()) < schedule.position(node);
        target =
            std::max(target, schedule.position(has_arrived ? users.front() : previous->second) + 1);
      }
      Schedule::Nodes moving = schedule.ancestors({node}, target, is_fixed);
      for (const Id needed : moving) {
        target = is_fixed(needed) ? std::max(target, schedule.position(needed) + 1) : target;
      }
      std::erase_if(moving, [&](Id needed) { return schedule.position(needed) < target; });
      moving.push_back(node);
      const Id before = schedule.position(node);
      schedule.hoist(moving, target);
      graph.nodes[node].prefetched = schedule.position(node) < before;
    }
    latest_in_group[call.group] = node;
  }
  schedule.commit(graph);
}

}  // namespace shardlens::graph
