#include <algorithm>
#include <iterator>

#include <fmt/format.h>

#include "server/features/graph/graph_document.h"
#include "server/features/graph/node_text.h"
#include "server/features/graph/wording.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

using graph::Graph;
using graph::Node;
using Lines = std::vector<std::string>;

constexpr std::size_t kMostListed = 8;

/// A code block, in which the user's text can be nothing but text.
std::string fenced(const Lines& lines) {
  std::string body;
  for (const std::string& line : lines) {
    body += LineWriter().plain(line).line.text + '\n';
  }
  std::string fence = "```";
  while (body.find(fence) != std::string::npos) {
    fence += '`';
  }
  return fmt::format("{0}text\n{1}{0}", fence, body);
}

Lines describe_tensor(const Graph& graph, Id id) {
  const Trace& trace = *graph.trace;
  const graph::Tensor& tensor = graph.tensors[id];
  const NodeText text(graph);
  Lines lines{fmt::format("{}: {}", graph.qualified_name(id), text.type_text(id))};
  const TensorType& type = trace.types[tensor.type];
  const TensorType& global = trace.types[tensor.placed == kNone ? tensor.type : tensor.placed];
  if (tensor.placed != kNone) {
    lines.push_back("shard of " + spell_type(global));
  }
  for (std::size_t axis = 0; axis < global.placements.size(); ++axis) {
    const Mesh& mesh = trace.meshes[global.mesh];
    lines.push_back(fmt::format("{} ({})   {}", mesh.names[axis], mesh.shape[axis],
                                spell_long(global.placements[axis])));
  }
  lines.push_back(spell_bytes(type.bytes()) + (type.is_dtensor() ? " in full" : " on this rank"));
  if (tensor.producer != kNone) {
    lines.push_back("from " + text.call_text(graph.nodes[tensor.producer]));
  }
  if (std::ranges::find(graph.saved, id, &graph::Port::tensor) != graph.saved.end()) {
    lines.emplace_back("saved for backward");
  }
  const auto users = std::ranges::count_if(graph.nodes, [id](const Node& node) {
    return std::ranges::find(node.inputs, id) != node.inputs.end();
  });
  lines.push_back("used by " + count_of(users, "node"));
  return lines;
}

Lines describe_node(const Graph& graph, const Node& node) {
  const Trace& trace = *graph.trace;
  const Context& context = trace.contexts[node.context];
  const NodeText text(graph);
  Lines lines{node.kind == Node::Kind::kAlias ? "a view that no operator made"
                                              : graph.call_of(node).name};
  for (std::size_t index = 0; index < std::min(node.inputs.size(), kMostListed); ++index) {
    lines.push_back(fmt::format("  {}: {}", graph.qualified_name(node.inputs[index]),
                                text.type_text(node.inputs[index])));
  }
  for (std::size_t index = 0; index < std::min(node.collectives.size(), kMostListed); ++index) {
    const Id op = node.collectives[index];
    lines.push_back(graph_wording::spell_collective(graph, op, graph.collective(op).bytes));
  }
  std::string when(spell(context.phase));
  if (const Id origin = trace.ops[node.op].origin; origin != kNone) {
    when += " of " + trace.calls[trace.ops[origin].call].name;
  }
  if (context.module != kNone) {
    const Module& module = trace.modules[context.module];
    when += module.path.empty() ? " in " + module.class_name
                                : fmt::format(" in {} ({})", module.path, module.class_name);
  }
  lines.push_back(when);
  for (Id region = context.region; region != kNone; region = trace.regions[region].parent) {
    lines.push_back("region " + trace.regions[region].name);
  }
  std::size_t depth = 0;
  for (Id frame = context.frame; frame != kNone && depth++ < kMostListed;
       frame = trace.frames[frame].caller) {
    lines.push_back(fmt::format("{} in {}",
                                graph_wording::spell_place(trace.location_of_frame(frame)),
                                trace.frames[frame].function));
  }
  return lines;
}

}  // namespace

std::optional<GraphHover> hover_in_graph(const GraphDocument& document, Point point) {
  if (point.line < 1 || point.line > std::ssize(document.lines)) {
    return std::nullopt;
  }
  const GraphLine& line = document.lines[point.line - 1];
  const Graph& graph =
      line.subgraph == kNone ? document.view.graph : document.view.subgraphs[line.subgraph];
  for (const GraphSpan& span : line.spans) {
    const TextRange range{{point.line, span.begin}, {point.line, span.end}};
    if (span.tensor != kNone && range.contains(point)) {
      return GraphHover{range, fenced(describe_tensor(graph, span.tensor))};
    }
  }
  if (line.node == kNone) {
    return std::nullopt;
  }
  const TextRange range{{point.line, line.spans.front().begin},
                        {point.line, static_cast<int>(line.text.size())}};
  if (!range.contains(point)) {
    return std::nullopt;
  }
  return GraphHover{range, fenced(describe_node(graph, graph.nodes[line.node]))};
}

}  // namespace shardlens
