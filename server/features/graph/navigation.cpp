#include <algorithm>
#include <array>
#include <iterator>
#include <set>

#include "server/features/graph/graph_document.h"

namespace shardlens {
namespace {

const graph::Graph& graph_of(const GraphDocument& document, const GraphLine& line) {
  return line.subgraph == kNone ? document.view.graph : document.view.subgraphs[line.subgraph];
}

/// The ranges of the file that nodes come from, directly or through calls.
std::set<Id> ranges_with_nodes(const GraphDocument& document, const std::string& file) {
  const Trace& trace = *document.view.graph.trace;
  std::set<Id> ranges;
  for (const GraphLine& line : document.lines) {
    if (line.node == kNone) {
      continue;
    }
    for (Id frame = trace.contexts[graph_of(document, line).nodes[line.node].context].frame;
         frame != kNone; frame = trace.frames[frame].caller) {
      ranges.insert(trace.frames[frame].range);
    }
  }
  std::erase_if(ranges,
                [&](Id range) { return trace.files[trace.ranges[range].file].path != file; });
  return ranges;
}

std::set<Id> ranges_meant(const Trace& trace, std::set<Id> ranges, Point point) {
  const TextRange* innermost = nullptr;
  for (const Id id : ranges) {
    const TextRange& range = trace.ranges[id].range;
    if (range.contains(point) && (innermost == nullptr || innermost->contains(range))) {
      innermost = &range;
    }
  }
  std::erase_if(ranges, [&](Id id) {
    const TextRange& range = trace.ranges[id].range;
    return innermost != nullptr ? range != *innermost : range.begin.line != point.line;
  });
  return ranges;
}

}  // namespace

std::optional<Location> source_of_line(const GraphDocument& document, int line) {
  if (line < 1 || line > std::ssize(document.lines) || document.lines[line - 1].source == kNone) {
    return std::nullopt;
  }
  return document.view.graph.trace->location_of_range(document.lines[line - 1].source);
}

std::vector<GraphNodeLink> nodes_of_source(const GraphDocument& document, const std::string& file,
                                           Point point, int from) {
  const Trace& trace = *document.view.graph.trace;
  const std::optional<Location> behind = source_of_line(document, from);
  const bool came_from_it = behind && behind->file == file &&
                            (behind->range.begin == point || behind->range.end == point);
  const std::set<Id> ranges = came_from_it
                                  ? std::set{document.lines[from - 1].source}
                                  : ranges_meant(trace, ranges_with_nodes(document, file), point);
  std::vector<GraphNodeLink> links;
  const GraphLine* previous = nullptr;
  for (int number = 1; number <= std::ssize(document.lines); ++number) {
    const GraphLine& line = document.lines[number - 1];
    const Point end{number, static_cast<int>(line.text.size())};
    if (line.node == kNone) {
      continue;
    }
    if (previous != nullptr && previous->node == line.node && previous->subgraph == line.subgraph) {
      links.back().range.end = end;
      continue;
    }
    const Context& context = trace.contexts[graph_of(document, line).nodes[line.node].context];
    Id frame = context.frame;
    while (frame != kNone && !ranges.contains(trace.frames[frame].range)) {
      frame = trace.frames[frame].caller;
    }
    if (frame != kNone) {
      links.push_back({{{number, line.spans.front().begin}, end}, context.phase});
      previous = &line;
    }
  }
  return links;
}

const GraphNodeLink* node_at(const std::vector<GraphNodeLink>& nodes, int line) {
  const auto found = std::ranges::find_if(nodes, [&](const GraphNodeLink& node) {
    return node.range.begin.line <= line && line <= node.range.end.line;
  });
  return found == nodes.end() ? nullptr : &*found;
}

const GraphNodeLink* next_node(const std::vector<GraphNodeLink>& nodes, int from) {
  std::array order = {Phase::kForward, Phase::kBackward, Phase::kOptimizer, Phase::kSetup};
  if (const GraphNodeLink* shown = node_at(nodes, from)) {
    std::ranges::rotate(order, std::next(std::ranges::find(order, shown->phase)));
  }
  for (const Phase phase : order) {
    const auto found = std::ranges::find(nodes, phase, &GraphNodeLink::phase);
    if (found != nodes.end()) {
      return &*found;
    }
  }
  return nullptr;
}

}  // namespace shardlens
