#include "server/features/graph/header_text.h"

#include <algorithm>
#include <set>
#include <string>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/features/graph/line_writer.h"
#include "server/features/graph/wording.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

std::string describe_source(const GraphView& view) {
  if (view.path == "traced") return "the graph that the script traces itself, after its own passes";
  if (view.options.source == GraphSource::kRecorded) {
    return "recorded, as the script ran eagerly";
  }
  const char* steps = view.path == "dynamo"   ? "Dynamo's graph capture, then AOT joint export"
                      : view.path == "strict" ? "strict torch.export, then AOT joint export"
                                              : "AOT joint export alone";
  return fmt::format("{} exported by path {} ({})", view.subject, view.path, steps);
}

/// "s0 = 6", for each symbol in the inputs' shapes.
std::set<std::string> dynamic_sizes(const graph::Graph& graph) {
  std::set<std::string> sizes;
  for (const graph::Port& input : graph.inputs) {
    const TensorType& type = graph.trace->types[graph.tensors[input.tensor].type];
    for (std::size_t dim = 0; dim < type.symbols.size(); ++dim) {
      if (!type.symbols[dim].empty() && input.role != Role::Kind::kTangent) {
        sizes.insert(fmt::format("{} = {}", type.symbols[dim], type.shape[dim]));
      }
    }
  }
  return sizes;
}

std::vector<std::string> describe_pass(graph::Pass pass, const PassSummary& summary) {
  const auto& [before, after, ranks] = summary;
  std::vector<std::string> lines{
      fmt::format("pass {}, before -> after:", graph_wording::spell(pass)),
      fmt::format("  collectives: {} -> {}", before.calls, after.calls),
      fmt::format("  largest collective: {} -> {}", spell_bytes(before.largest_call),
                  spell_bytes(after.largest_call)),
      fmt::format("  all-gathers that overlap computation: {} of {} -> {} of {}", before.overlapped,
                  before.all_gathers, after.overlapped, after.all_gathers),
      fmt::format("  most gathered data in flight: {} -> {}", spell_bytes(before.peak_in_flight),
                  spell_bytes(after.peak_in_flight))};
  if (!ranks.empty()) {
    lines.push_back(fmt::format("  the order of collectives still agrees with {} {}",
                                ranks.size() == 1 ? "rank" : "ranks", fmt::join(ranks, ", ")));
  }
  return lines;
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
        failed.location.file.empty()
            ? ""
            : fmt::format(" ({})", graph_wording::spell_place(failed.location));
    add(fmt::format("  {}{}: {}",
                    failed.path.empty() ? "no export" : fmt::format("path {} failed", failed.path),
                    place, failed.message));
  }
  if (view.min_cut && options.part != graph::Part::kJoint) {
    add("partition: by the min-cut partitioner");
  }
  if (const std::set<std::string> meshes = graph_wording::meshes_of(graph); !meshes.empty()) {
    add(fmt::format("mesh: {}", fmt::join(meshes, ", ")));
  }
  if (const std::set<std::string> sizes = dynamic_sizes(graph); !sizes.empty()) {
    add(fmt::format("dynamic: bytes are counted for {}", fmt::join(sizes, ", ")));
  }
  const auto totals = graph::totals_of(graph, 0, static_cast<Id>(graph.nodes.size()));
  add(fmt::format("total: {}{}", graph_wording::spell_totals(totals),
                  graph.dead_nodes == 0 || options.part != graph::Part::kJoint
                      ? ""
                      : fmt::format("; {} dropped", count_of(graph.dead_nodes, "dead node"))));
  std::ranges::for_each(describe_collectives(graph), add);
  if (view.pass_summary) {
    std::ranges::for_each(describe_pass(options.pass, *view.pass_summary), add);
  }
  for (const std::string& note : view.notes) {
    add("note: " + note);
  }
  return lines;
}

}  // namespace shardlens
