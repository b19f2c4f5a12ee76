#include "server/analysis/graph/passes.h"

#include <algorithm>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "server/analysis/graph/schedule.h"

namespace shardlens::graph {
namespace {

using Issued = std::tuple<std::vector<int>, CollectiveKind, std::size_t, std::int64_t>;

std::vector<Issued> issued_with(const Graph& graph, int other_rank) {
  std::vector<Issued> issued;
  for (const Node& node : graph.nodes) {
    if (node.collectives.empty()) {
      continue;
    }
    const Collective& call = graph.collective(node.collectives.front());
    const std::vector<int>& ranks = graph.trace->groups[call.group].ranks;
    if (call.kind != CollectiveKind::kSend && call.kind != CollectiveKind::kRecv &&
        std::ranges::find(ranks, other_rank) != ranks.end()) {
      // Each rank of an all-to-all may send an amount of its own.
      issued.emplace_back(ranks, call.kind, node.collectives.size(),
                          call.kind == CollectiveKind::kAllToAll ? 0 : graph.bytes_of(node));
    }
  }
  return issued;
}

}  // namespace

void apply(Pass pass, Graph& graph) {
  if (pass == Pass::kBucket) {
    bucket_collectives(graph);
  } else if (pass == Pass::kPrefetch) {
    prefetch_all_gathers(graph);
  }
}

Communication measure_communication(const Graph& graph) {
  struct InFlight {
    std::int64_t bytes = 0;
    int computed_before = 0;
    bool used = false;
  };
  Communication measured;
  std::vector<InFlight> gathers;
  std::unordered_map<Id, std::size_t> gather_into;  // By storage.
  std::int64_t in_flight = 0;
  int computed = 0;
  for (const Node& node : graph.nodes) {
    for (const Id input : node.inputs) {
      const auto found = gather_into.find(graph.tensors[input].storage);
      if (found != gather_into.end() && !gathers[found->second].used) {
        InFlight& gather = gathers[found->second];
        gather.used = true;
        in_flight -= gather.bytes;
        measured.overlapped += computed > gather.computed_before ? 1 : 0;
      }
    }
    if (node.collectives.empty()) {
      const bool computes =
          !only_moves_data(graph, node) && graph.call_of(node).kind != Call::Kind::kWait;
      computed += computes ? 1 : 0;
      continue;
    }
    ++measured.calls;
    measured.largest_call = std::max(measured.largest_call, graph.bytes_of(node));
    if (graph.collective(node.collectives.front()).kind == CollectiveKind::kAllGather) {
      for (const Id result : node.writes.empty() ? node.outputs : node.writes) {
        gather_into[graph.tensors[result].storage] = gathers.size();
      }
      gathers.push_back({graph.bytes_of(node), computed});
      in_flight += gathers.back().bytes;
      measured.peak_in_flight = std::max(measured.peak_in_flight, in_flight);
    }
  }
  measured.all_gathers = static_cast<int>(gathers.size());
  return measured;
}

bool same_collective_order(const Graph& first, const Graph& second) {
  return issued_with(first, second.trace->rank) == issued_with(second, first.trace->rank);
}

}  // namespace shardlens::graph
