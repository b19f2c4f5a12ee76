#pragma once

#include <optional>
#include <string>

#include "server/features/graph/graph_view.h"

namespace shardlens::lsp {

/// What a graph document shows of the current target.
struct GraphChoice {
  GraphOptions options{.source = GraphSource::kRecorded};  ///< Its `rank` does not count.
  std::optional<int> rank;                                 ///< None follows the chosen rank.
};

/// "graph/joint.local.shardlens". It says all of the choice, so a new server can print it again.
std::string name_of_graph(const GraphChoice& choice);
/// None for the name of anything else.
std::optional<GraphChoice> graph_named(const std::string& name);

}  // namespace shardlens::lsp
