#pragma once

#include <vector>

#include "server/features/graph/node_text.h"

namespace shardlens {

/// A line for each port, in order. Ports whose names differ by one layer's number, and that are the
/// same otherwise, share a line: `blocks.{0..31}.norm.weight`. So do constants of one type.
std::vector<GraphLine> port_lines(const graph::Graph& graph, const NodeText& text,
                                  const std::vector<graph::Port>& ports, int indent);

}  // namespace shardlens
