#include "server/features/graph/graph_view.h"

#include <algorithm>
#include <memory>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/analysis/collectives.h"
#include "server/analysis/graph/extent.h"
#include "server/analysis/graph/folding.h"
#include "server/analysis/lost_features.h"
#include "server/analysis/wording.h"
#include "server/features/graph/wording.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

using TracePointer = std::shared_ptr<const Trace>;

const Fact* find_fact(const Trace& trace, std::string_view kind) {
  const auto found = std::ranges::find(trace.facts, kind, &Fact::kind);
  return found == trace.facts.end() ? nullptr : &*found;
}

std::vector<FailedPath> failed_paths(const Trace& exported) {
  std::vector<FailedPath> paths;
  for (const Fact& fact : exported.facts) {
    if (fact.kind == "export_failure") {
      paths.push_back({fact.text("path"), first_line(fact.text("message")), fact.text("help"),
                       exported.location_of_frame(fact.frame)});
    }
  }
  if (find_fact(exported, "exported") == nullptr && exported.ending != Trace::Ending::kFinished) {
    const CaptureFailure cause = why_cut_short(exported);
    paths.push_back({"", cause.message, cause.help, cause.location});
  }
  return paths;
}

GraphUnavailable no_export(const GraphView& view) {
  if (view.failed_paths.empty()) {
    return GraphUnavailable({fmt::format("rank {} has not been exported", view.options.rank)});
  }
  std::vector<std::string> causes;
  for (const FailedPath& failed : view.failed_paths) {
    causes.push_back(failed.path.empty()
                         ? failed.message
                         : fmt::format("path {} failed: {}", failed.path, failed.message));
  }
  const FailedPath& first = view.failed_paths.front();
  return GraphUnavailable({fmt::format("there is no exported graph: {}", fmt::join(causes, "; ")),
                           first.help, first.location});
}

/// Chooses the trace, and fills in what the header says of that choice.
TracePointer choose_trace(const Capture& capture, GraphView& view) {
  GraphOptions& options = view.options;
  const auto recorded = capture.ranks.find(options.rank);
  const bool has_export = capture.exported && find_fact(*capture.exported, "exported") != nullptr;
  if (!has_export && recorded != capture.ranks.end() && recorded->second &&
      recorded->second->traces_itself()) {
    options.source = GraphSource::kRecorded;
    view.path = "traced";
    return recorded->second;
  }
  if (options.source != GraphSource::kRecorded && capture.exported &&
      capture.exported->rank == options.rank) {
    view.failed_paths = failed_paths(*capture.exported);
    const Fact* exported = find_fact(*capture.exported, "exported");
    const bool is_the_step =
        exported != nullptr && exported->flag("backward") && exported->flag("whole");
    if (exported != nullptr && (is_the_step || recorded == capture.ranks.end() ||
                                options.source == GraphSource::kExported)) {
      std::erase_if(view.failed_paths, [&](const FailedPath& failed) {
        return failed.path.empty() || failed.path == exported->text("path");
      });
      options.source = GraphSource::kExported;
      view.path = exported->text("path");
      view.subject = exported->text("subject");
      view.notes = exported->list("notes");
      if (options.part == graph::Part::kJoint && exported->flag("checkpointed")) {
        view.notes.emplace_back(
            "checkpointed code stands here once; the backward part shows what runs again");
      }
      view.min_cut = !graph::exported_extents(*capture.exported, "partitioned").empty();
      return capture.exported;
    }
    if (exported != nullptr && !exported->flag("whole")) {
      view.notes.push_back(fmt::format("the exported graph of {} is only a part of this step",
                                       exported->text("subject")));
    }
  }
  if (options.source == GraphSource::kExported) {
    throw no_export(view);
  }
  if (recorded == capture.ranks.end() || !recorded->second) {
    throw GraphUnavailable({fmt::format("rank {} has not been recorded", options.rank)});
  }
  options.source = GraphSource::kRecorded;
  view.path = "recorded";
  return recorded->second;
}

/// `check` lists the collectives of the whole step, and a graph ends with the backward pass.
void note_later_collectives(const Trace& trace, GraphView& view) {
  const StepParts parts(trace);
  std::int64_t count = 0;
  std::string first;
  for (Id op = parts.begin; op < parts.end; ++op) {
    const Op& ran = trace.ops[op];
    const Context& context = trace.contexts[ran.context];
    const bool is_later = context.phase == Phase::kOptimizer || context.step > parts.first_step;
    if (!trace.calls[ran.call].collective || !parts.is_in_step(op) || !is_later ||
        (parts.steps > 1 && context.step > parts.first_step)) {
      continue;
    }
    const CollectiveSummary call = summarize_collective(trace, op);
    if (call.group_size > 1 && count++ == 0) {
      first = fmt::format("{} at {}", spell(call.kind), graph_wording::spell_place(call.location));
    }
  }
  if (count == 0) return;
  view.notes.push_back(fmt::format("not in this graph: {} after the backward pass, from the {}",
                                   count_of(count, "collective"), first));
}

void note_gaps(const Trace& trace, GraphView& view) {
  if (view.options.source == GraphSource::kRecorded) note_later_collectives(trace, view);
  if (view.options.source == GraphSource::kRecorded && trace.ending != Trace::Ending::kFinished) {
    // What goes wrong after the backward pass takes nothing from the graph.
    view.complete =
        view.graph.has_backward && std::ranges::any_of(trace.contexts, [](const Context& context) {
          return context.phase == Phase::kOptimizer || context.step > 0;
        });
    if (!view.complete) {
      const CaptureFailure cause = why_cut_short(trace);
      const bool has_place = !cause.location.file.empty();
      view.notes.push_back(fmt::format(
          "incomplete{}: {}", has_place ? " at " + graph_wording::spell_place(cause.location) : "",
          cause.message));
      std::erase_if(view.failed_paths,
                    [&](const FailedPath& failed) { return failed.message == cause.message; });
    }
  }
  if (!view.graph.has_backward) {
    const bool empty = view.graph.nodes.empty() && view.options.part != graph::Part::kBackward;
    if (view.complete) {
      view.notes.emplace_back(empty ? "no forward or backward op ran"
                                    : "there is no backward pass, so this is no joint graph");
    }
    if (view.options.part == graph::Part::kJoint) {
      view.options.part = graph::Part::kForward;
    }
  }
}

/// Applies the pass, unless ranks that agree on their collectives would then disagree.
void apply_pass(const std::vector<TracePointer>& others, GraphView& view) {
  const GraphOptions& options = view.options;
  graph::Graph changed = view.graph;
  graph::apply(options.pass, changed);
  std::vector<int> compared;
  for (const TracePointer& trace : others) {
    graph::Graph other = graph::build_graph(trace, options.level, options.part);
    if (!graph::same_collective_order(view.graph, other)) {
      view.notes.push_back(
          fmt::format("rank {} disagrees on its collectives even before the pass", trace->rank));
      continue;
    }
    graph::apply(options.pass, other);
    if (!graph::same_collective_order(changed, other)) {
      view.notes.push_back(fmt::format(
          "the pass is not applied: rank {} would issue its collectives in another order",
          trace->rank));
      changed = view.graph;
      compared.clear();
      break;
    }
    compared.push_back(trace->rank);
  }
  view.pass_summary = {graph::measure_communication(view.graph),
                       graph::measure_communication(changed), std::move(compared)};
  view.graph = std::move(changed);
}

}  // namespace

GraphView view_graph(const Capture& capture, const GraphOptions& options,
                     const std::vector<TracePointer>& other_exports) {
  GraphView view{.options = options, .target = capture.target};
  if (options.pass != graph::Pass::kNone) {
    view.options.level = graph::Level::kLocal;
  }
  const TracePointer trace = choose_trace(capture, view);
  view.graph = graph::build_graph(trace, view.options.level, options.part);
  view.subgraphs = graph::build_subgraphs(trace);
  note_gaps(*trace, view);
  for (const LostFeature& lost : lost_features(capture)) {
    view.notes.push_back(fmt::format("{}: {}", lost.message, lost.loss));
  }
  if (options.pass == graph::Pass::kNone) {
    return view;
  }
  std::vector<TracePointer> others;
  if (view.options.source == GraphSource::kExported) {
    others = other_exports;
    std::erase_if(others, [](const TracePointer& other) {
      return !other || find_fact(*other, "exported") == nullptr;
    });
  } else {
    for (const auto& [rank, other] : capture.ranks) {
      if (rank != options.rank && other && other->ending != Trace::Ending::kNotYet) {
        others.push_back(other);
      }
    }
  }
  apply_pass(others, view);
  return view;
}

std::vector<graph::Section> GraphView::sections() const {
  return options.fold ? graph::fold_repeats(graph::outline(graph)) : graph::outline(graph);
}

CaptureFailure why_cut_short(const Trace& trace) {
  if (const Fact* exception = find_fact(trace, "exception")) {
    return {fmt::format("the script raised {}: {}", exception->text("type"),
                        first_line(exception->text("message"))),
            "`shardlens check` explains the error", trace.location_of_frame(exception->frame)};
  }
  if (const Fact* limit = find_fact(trace, "limit")) {
    return {first_line(limit->text("message")), limit->text("help"),
            trace.location_of_frame(limit->frame)};
  }
  return {"the run has not ended"};
}

std::vector<int> peers_of(const GraphView& view) {
  const graph::Graph& graph = view.graph;
  std::set<int> peers;
  for (const graph::Node& node : graph.nodes) {
    for (const Id op : node.collectives) {
      // Uneven shards set the first and the last rank of a group furthest apart.
      const std::vector<int>& ranks = graph.trace->groups[graph.collective(op).group].ranks;
      if (ranks.size() > 1) {
        peers.insert(ranks.back() == graph.trace->rank ? ranks.front() : ranks.back());
      }
    }
  }
  return {peers.begin(), peers.end()};
}

}  // namespace shardlens
