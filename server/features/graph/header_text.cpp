#include "server/features/graph/header_text.h"

#include <algorithm>
#include <string>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/features/graph/line_writer.h"
#include "server/features/graph/wording.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

using graph_wording::count_of;

std::string describe_source(const GraphView& view) {
  if (view.options.source == GraphSource::kRecorded) {
    return "recorded, as the script ran eagerly";
  }
  const char* steps = view.path == "dynamo"   ? "Dynamo's graph capture, then AOT joint export"
                      : view.path == "strict" ? "strict torch.export, then AOT joint export"
                                              : "AOT joint export alone";
  return fmt::format("{} exported by path {} ({})", view.subject, view.path, steps);
}

std::vector<std::string> meshes_of(const graph::Graph& graph) {
  const Trace& trace = *graph.trace;
  std::vector<bool> used(trace.meshes.size());
  for (const graph::Tensor& tensor : graph.tensors) {
    const TensorType& type = trace.types[tensor.placed == kNone ? tensor.type : tensor.placed];
    if (type.is_dtensor()) {
      used[type.mesh] = true;
    }
  }
  std::vector<std::string> meshes;
  for (std::size_t mesh = 0; mesh < used.size(); ++mesh) {
    if (used[mesh]) {
      meshes.push_back(spell_mesh(trace.meshes[mesh]));
    }
  }
  std::ranges::sort(meshes);
  meshes.erase(std::unique(meshes.begin(), meshes.end()), meshes.end());
  return meshes;
}

/// A line for each phase and axis: "forward on tp: 6 all_gather (1 MiB), 5 reduce_scatter (1 MiB)".
std::vector<std::string> describe_collectives(const graph::Graph& graph) {
  std::vector<std::string> lines;
  std::string previous;
  for (const graph::CollectiveTotal& total : graph::total_collectives(graph)) {
    const std::string heading = fmt::format("  {} on {}: ", spell(total.phase), total.axis);
    if (heading == previous) {
      lines.back() += ", ";
    } else {
      lines.push_back(previous = heading);
    }
    lines.back() +=
        fmt::format("{} {} ({})", total.count, spell(total.kind), spell_bytes(total.bytes));
  }
  return lines;
}

}  // namespace

std::vector<GraphLine> header_lines(const GraphView& view) {
  const graph::Graph& graph = view.graph;
  const GraphOptions& options = view.options;
  std::vector<GraphLine> lines;
  const auto add = [&lines](const std::string& text) {
    lines.push_back(LineWriter().remark(text).line);
  };
  add(fmt::format("{} graph{}{}, rank {} of {}, {} level", graph_wording::spell(options.part),
                  view.target.empty() ? "" : " of ", view.target, graph.trace->rank,
                  graph.trace->world_size,
                  options.level == graph::Level::kLocal ? "local" : "DTensor"));
  add("source: " + describe_source(view));
  for (const FailedPath& failed : view.failed_paths) {
    const std::string place =
        failed.location.file.empty() ? "" : " at " + graph_wording::spell_place(failed.location);
    add(fmt::format("  {} failed{}: {}", failed.path.empty() ? "export" : "path " + failed.path,
                    place, failed.message));
  }
  if (view.min_cut && options.part != graph::Part::kJoint) {
    add("partition: by the min-cut partitioner");
  }
  if (const std::vector<std::string> meshes = meshes_of(graph); !meshes.empty()) {
    add(fmt::format("mesh: {}", fmt::join(meshes, ", ")));
  }
  const auto totals = graph::totals_of(graph, 0, static_cast<Id>(graph.nodes.size()));
  add(fmt::format("total: {}{}", graph_wording::spell_totals(totals),
                  graph.dead_nodes == 0 || options.part != graph::Part::kJoint
                      ? ""
                      : fmt::format("; {} dropped", count_of(graph.dead_nodes, "dead node"))));
  std::ranges::for_each(describe_collectives(graph), add);
  if (!view.pass_summary.empty()) {
    add(fmt::format("pass {}, before -> after:", graph_wording::spell(options.pass)));
  }
  for (const PassRow& row : view.pass_summary) {
    const auto figure = [&row](std::int64_t number) {
      return row.bytes ? spell_bytes(number) : std::to_string(number);
    };
    add(fmt::format("  {}: {} -> {}", row.what, figure(row.before), figure(row.after)));
  }
  for (const std::string& note : view.notes) {
    add("note: " + note);
  }
  return lines;
}

}  // namespace shardlens
