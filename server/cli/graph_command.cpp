#include <algorithm>
#include <filesystem>
#include <limits>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <unistd.h>

#include "server/cli/command.h"
#include "server/cli/output/output.h"
#include "server/cli/output/places.h"
#include "server/cli/target_options.h"
#include "server/cli/terminal.h"
#include "server/features/graph/graph_document.h"
#include "server/workspace/setup_error.h"

namespace shardlens::cli {
namespace {

constexpr int kNoOtherRank = std::numeric_limits<int>::min();

/// Some ranks of one target to capture, and what came of it.
struct RankCaptures {
  TargetOutcome target;
  GraphSource source = GraphSource::kAuto;  ///< Of the next capture.
  std::vector<int> ranks;                   ///< Likewise.
  std::map<int, std::shared_ptr<const Trace>> exports;

  [[nodiscard]] GraphView view(GraphOptions options, int rank) const {
    Capture capture = target.capture;
    std::vector<std::shared_ptr<const Trace>> other_exports;
    for (const auto& [exported_rank, trace] : exports) {
      (exported_rank == rank ? capture.exported : other_exports.emplace_back()) = trace;
    }
    options.rank = rank;
    return view_graph(capture, options, other_exports);
  }
};

class GraphCommand : public Command {
 public:
  Syntax syntax() override {
    Syntax syntax{.name = "graph",
                  .summary = "Print the joint forward and backward graph",
                  .examples = {"shardlens graph train.py --world-size 8",
                               "shardlens graph tiny --level local --part backward --rank 3",
                               "shardlens graph tiny --rank 0 --diff 7",
                               "shardlens graph tiny --pass bucket --color always | less -R",
                               "shardlens graph tiny --format dot | dot -Tsvg > graph.svg"}};
    syntax.options = {
        {.name = "--level",
         .help = "Ops on DTensors (the default), or on one rank's shards",
         .value = &level_,
         .choices = {"dtensor", "local"}},
        {.name = "--part",
         .help = "Which part of the step",
         .value = &part_,
         .choices = {"joint", "forward", "backward"}},
        {.name = "--rank", .help = "Whose graph (default: 0)", .value = &rank_, .value_name = "R"},
        {.name = "--diff",
         .help = "Print how this rank's graph differs from that of --rank",
         .value = &other_rank_,
         .value_name = "R"},
        {.name = "--source",
         .help = "How the graph is captured",
         .value = &source_,
         .choices = {"auto", "exported", "recorded"}},
        {.name = "--export-path",
         .help = "Export by this path alone",
         .value = &export_path_,
         .choices = {"dynamo", "aot", "strict"}},
        {.name = "--model",
         .help = "What to export: a module's path or class, or a function's name",
         .value = &model_,
         .value_name = "NAME"},
        {.name = "--pass",
         .help = "Show the local graph after bucketing collectives or prefetching all-gathers",
         .value = &pass_,
         .choices = {"bucket", "prefetch"}},
        {.name = "--no-fold", .help = "Print repeated layers in full", .value = &no_fold_},
        {.name = "--format",
         .help = "How the graph is written",
         .value = &format_,
         .choices = {"text", "json", "dot"}},
        {.name = "--color",
         .help = "When text is coloured",
         .value = &color_,
         .choices = {"auto", "always", "never"}}};
    targets_.add_to(syntax);
    return syntax;
  }

  ExitStatus run() override {
    refuse_contradictions();
    std::vector<RankCaptures> all;
    for (TargetOutcome& target : targets_.select()) {
      if (!model_.empty()) target.configured.target.model = model_;
      all.push_back({std::move(target), source(), {rank_}});
      if (other_rank_ != kNoOtherRank) all.back().ranks.push_back(other_rank_);
      refuse_unknown_ranks(all.back());
    }
    capture(all);
    bool needs_recording = false;
    for (RankCaptures& captures : all) {
      if (captures.source == GraphSource::kExported && !captures.exports.empty() &&
          captures.exports.begin()->second->traces_itself()) {
        captures.source = GraphSource::kRecorded;
        needs_recording = true;
      }
    }
    if (needs_recording) capture(all);
    if (!pass_.empty()) {
      std::ranges::for_each(all, [this](RankCaptures& captures) { ask_for_peers(captures); });
      capture(all);
    }
    Outcome outcome;
    bool raised = false;
    for (RankCaptures& captures : all) {
      try {
        const bool is_later = &captures != &all.front();
        write_stdout((is_later && format_ == "text" ? "\n" : "") + render(captures, raised));
      } catch (const GraphUnavailable& error) {
        Capture& failed = captures.target.capture;
        if (failed.failures.empty()) failed.failures.push_back(error.failure);
      }
      // Graphs say themselves what they lack; a limit after the step takes nothing from them.
      captures.target.analysis.complete = true;
      // A patch that an export lacks is a failure all the same.
      if (!captures.exports.empty()) {
        captures.target.capture.exported = captures.exports.begin()->second;
      }
      outcome.targets.push_back(std::move(captures.target));
    }
    print_failures(outcome);
    return raised && outcome.complete() ? ExitStatus::kFindings : outcome.exit_status();
  }

 private:
  [[nodiscard]] GraphSource source() const {
    if (source_ == "exported" || !export_path_.empty() || !model_.empty()) {
      return GraphSource::kExported;
    }
    return source_ == "recorded" ? GraphSource::kRecorded : GraphSource::kAuto;
  }

  [[nodiscard]] GraphOptions options() const {
    return {.level = level_ == "local" ? graph::Level::kLocal : graph::Level::kDTensor,
            .part = part_ == "forward"    ? graph::Part::kForward
                    : part_ == "backward" ? graph::Part::kBackward
                                          : graph::Part::kJoint,
            .pass = pass_ == "bucket"     ? graph::Pass::kBucket
                    : pass_ == "prefetch" ? graph::Pass::kPrefetch
                                          : graph::Pass::kNone,
            .source = source(),
            .fold = !no_fold_};
  }

  void refuse_contradictions() const {
    if (source_ == "recorded" && source() == GraphSource::kExported) {
      throw SetupError(fmt::format("{} is about exported graphs, and the source is `recorded`",
                                   model_.empty() ? "--export-path" : "--model"),
                       "leave out --source");
    }
    if (level_ == "dtensor" && !pass_.empty()) {
      throw SetupError("a pass rewrites the local graph, and the level is `dtensor`",
                       "leave out --level");
    }
    if (other_rank_ != kNoOtherRank && format_ != "text") {
      throw SetupError(fmt::format("--diff compares text, and the format is `{}`", format_),
                       "leave out --format");
    }
  }

  static void refuse_unknown_ranks(const RankCaptures& captures) {
    const int world_size = captures.target.configured.target.world_size;
    for (const int rank : captures.ranks) {
      if (rank < 0 || rank >= world_size) {
        throw SetupError(fmt::format("{} has no rank {}", captures.target.name, rank),
                         fmt::format("its ranks are 0 to {}", world_size - 1));
      }
    }
  }

  /// Captures the `ranks` of each, and adds them to what it has.
  void capture(std::vector<RankCaptures>& all) const {
    JobOptions job;
    if (!export_path_.empty()) job["path"] = export_path_;
    std::vector<TargetOutcome> targets;
    std::vector<Stages> stages;
    std::vector<RankCaptures*> owners;
    for (RankCaptures& captures : all) {
      for (const int rank : captures.ranks) {
        Stages wanted{.ranks = {}, .other_ranks = false, .dynamo = false};
        if (captures.source != GraphSource::kRecorded) wanted.exported = {rank, job};
        if (captures.source != GraphSource::kExported && rank == captures.ranks.front()) {
          wanted.ranks = captures.ranks;
        }
        targets.push_back(captures.target);
        stages.push_back(std::move(wanted));
        owners.push_back(&captures);
      }
    }
    targets_.capture(targets, stages);
    for (std::size_t index = 0; index < targets.size(); ++index) {
      Capture& part = targets[index].capture;
      Capture& whole = owners[index]->target.capture;
      whole.target = part.target;
      if (owners[index]->source != GraphSource::kExported) whole.ranks.merge(part.ranks);
      if (part.exported) owners[index]->exports[part.exported->rank] = part.exported;
      whole.failures.insert(whole.failures.end(), part.failures.begin(), part.failures.end());
    }
  }

  /// Which ranks a pass must agree with shows only in the graph.
  void ask_for_peers(RankCaptures& captures) const {
    const std::vector<int> captured = std::exchange(captures.ranks, {});
    try {
      const GraphView view =
          captures.view({.level = graph::Level::kLocal, .source = source()}, rank_);
      captures.ranks = peers_of(view);
      std::erase_if(captures.ranks, [&](int rank) { return std::ranges::count(captured, rank); });
      captures.source = view.options.source;
    } catch (const GraphUnavailable&) {
      captures.ranks.clear();  // `render` meets the same error, and reports it.
    }
  }

  /// Adds to the capture's failures why a graph is cut short, unless the script `raised`.
  std::string render(RankCaptures& captures, bool& raised) const {
    GraphOptions shown = options();
    const auto view_of = [&](int rank) {
      GraphView view = captures.view(shown, rank);
      if (!view.complete && view.graph.trace->ending == Trace::Ending::kRaised) {
        raised = true;
      } else if (!view.complete && captures.target.capture.failures.empty()) {
        captures.target.capture.failures.push_back(why_cut_short(*view.graph.trace));
      }
      return view;
    };
    const bool color = color_ == "auto" ? Palette::of(STDOUT_FILENO).enabled : color_ == "always";
    if (other_rank_ != kNoOtherRank) {
      const GraphOptions plain{.source = shown.source};
      if (captures.view(plain, rank_).options.source !=
          captures.view(plain, other_rank_).options.source) {
        shown.source = GraphSource::kRecorded;
      }
      return diff_graphs(print_graph(view_of(rank_)), print_graph(view_of(other_rank_)), color);
    }
    GraphView view = view_of(rank_);
    if (format_ == "json") {
      const Places places({}, std::filesystem::current_path());
      return render_graph_json(view, [&](const std::string& file) { return places.path(file); });
    }
    if (format_ == "dot") return render_graph_dot(view);
    return print_graph(std::move(view)).text(color);
  }

  TargetOptions targets_;
  std::string level_;
  std::string part_ = "joint";
  int rank_ = 0;
  int other_rank_ = kNoOtherRank;
  std::string source_ = "auto";
  std::string export_path_;
  std::string model_;
  std::string pass_;
  bool no_fold_ = false;
  std::string format_ = "text";
  std::string color_ = "auto";
};

}  // namespace

std::unique_ptr<Command> graph_command() { return std::make_unique<GraphCommand>(); }

}  // namespace shardlens::cli
