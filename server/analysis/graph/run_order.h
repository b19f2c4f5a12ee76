#pragma once

#include <string>
#include <vector>

#include "server/analysis/graph/graph.h"

namespace shardlens::graph {

/// For each node, in order, its ops: several for a bucket. "aten.mm.default#2" is the third op of
/// that name in the trace, so another export of the same model can find it again.
using RunOrder = std::vector<std::vector<std::string>>;

/// `graph` is at local level.
RunOrder run_order(const Graph& graph);

}  // namespace shardlens::graph
