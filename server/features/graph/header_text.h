#pragma once

#include <vector>

#include "server/features/graph/graph_document.h"

namespace shardlens {

/// The comment at the top of a document: what the graph is, what made it, and its totals.
std::vector<GraphLine> header_lines(const GraphView& view);

}  // namespace shardlens
