#pragma once

#include <cstdint>

#include "server/analysis/graph/graph.h"

/// Rewrites of a local-level graph that show what a compiler could make of its communication.
/// Every node stays after those whose results or in-place writes it depends on, and on its side of
/// each send, receive, barrier, broadcast and read by Python. A pass decides by dependencies and
/// full sizes alone, never by a shard's size, so ranks that run the same program decide alike.
namespace shardlens::graph {

/// A bucket's collectives together are no larger than this.
inline constexpr std::int64_t kBucketBytes = std::int64_t{128} << 20;

/// Merges independent all-gathers, reduce-scatters or all-reduces of one group, dtype and
/// reduction. Gathers move up to the first of their bucket, and reductions down to the last.
void bucket_collectives(Graph& graph);

/// Starts each all-gather when the collective before it in its group has arrived, if only views and
/// copies lie between its input and that place. Its wait stays. A group's order does not change.
void prefetch_all_gathers(Graph& graph);

void apply(Pass pass, Graph& graph);

/// What the passes change.
struct Communication {
  int calls = 0;
  std::int64_t largest_call = 0;
  int all_gathers = 0;
  int overlapped = 0;  ///< All-gathers with computation between their start and their first use.
  std::int64_t peak_in_flight =
      0;  ///< Bytes of all-gathers that have started and are not used yet.
};

Communication measure_communication(const Graph& graph);

/// Whether two ranks' graphs issue the same collectives in the same order, in the groups that both
/// ranks belong to.
bool same_collective_order(const Graph& first, const Graph& second);

}  // namespace shardlens::graph
