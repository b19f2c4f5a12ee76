#include <algorithm>
#include <map>
#include <numeric>
#include <span>

#include <fmt/format.h>
#include <unistd.h>

#include "server/cli/command.h"
#include "server/cli/compare/formats.h"
#include "server/cli/destination.h"
#include "server/cli/output/output.h"
#include "server/cli/target_options.h"
#include "server/workspace/files.h"

namespace shardlens::cli {
namespace {

/// So many runs' traces are in memory at once.
constexpr std::size_t kRunsAtOnce = 32;

/// A rank that sends messages is a stage of a pipeline, and says little about the other stages.
bool sends_messages(const TargetOutcome& target) {
  const Trace* trace = target.first_rank();
  return trace != nullptr && std::ranges::any_of(trace->calls, [](const Call& call) {
           return call.collective && (call.collective->kind == CollectiveKind::kSend ||
                                      call.collective->kind == CollectiveKind::kRecv);
         });
}

/// The runs of one call. Each is first estimated from rank 0 alone.
class Sweep {
 public:
  /// `sizes` are one target at each world size.
  Sweep(const TargetOptions& options, const std::vector<TargetOutcome>& sizes,
        const std::vector<Combination>& combinations)
      : options_(options) {
    for (const TargetOutcome& size : sizes) {
      for (const Combination& values : combinations) {
        TargetOutcome& target = planned_.emplace_back(size);
        substitute(target.configured.target, values);
        target.name = spell_combination(values, target.configured.target.world_size);
        runs_.push_back({.values = values});
      }
    }
    has_all_ranks_.resize(runs_.size());
  }

  /// Returns the runs, best first.
  std::vector<ComparedRun> rank() {
    std::vector<std::size_t> all(runs_.size());
    std::iota(all.begin(), all.end(), 0);
    estimate(estimate(all, /*all_ranks=*/false), /*all_ranks=*/true);
    // The winner must fit on every rank.
    std::vector<std::size_t> order = best_first(runs_);
    while (runs_[order.front()].fits() && !has_all_ranks_[order.front()]) {
      estimate({order.front()}, /*all_ranks=*/true);
      order = best_first(runs_);
    }
    std::vector<ComparedRun> ranked;
    for (const std::size_t index : order) ranked.push_back(runs_[index]);
    return ranked;
  }

  /// What kept shardlens from estimating a run.
  [[nodiscard]] Outcome failures() const {
    Outcome outcome;
    for (const auto& [index, failure] : failures_) outcome.failures.push_back(failure);
    return outcome;
  }

 private:
  /// Returns those of the runs that need their other ranks.
  std::vector<std::size_t> estimate(const std::vector<std::size_t>& chosen, bool all_ranks) {
    std::vector<std::size_t> pipelines;
    for (std::size_t first = 0; first < chosen.size(); first += kRunsAtOnce) {
      const auto part =
          std::span(chosen).subspan(first, std::min(kRunsAtOnce, chosen.size() - first));
      std::vector<TargetOutcome> targets;
      for (const std::size_t index : part) targets.push_back(planned_[index]);
      options_.capture_and_analyze(targets, {.other_ranks = all_ranks, .dynamo = false});
      for (std::size_t position = 0; position < part.size(); ++position) {
        const TargetOutcome& target = targets[position];
        const std::size_t index = part[position];
        runs_[index] = summarize_run(runs_[index].values, target);
        has_all_ranks_[index] =
            all_ranks || std::ssize(target.capture.ranks) == runs_[index].world_size;
        if (!has_all_ranks_[index] && sends_messages(target)) pipelines.push_back(index);
        failures_.erase(index);
        if (!runs_[index].is_complete) failures_[index] = target.failures().front();
      }
    }
    return pipelines;
  }

  const TargetOptions& options_;
  std::vector<TargetOutcome> planned_;
  std::vector<ComparedRun> runs_;
  std::vector<bool> has_all_ranks_;
  std::map<std::size_t, CaptureFailure> failures_;
};

void require_one_target(const std::vector<TargetOutcome>& selected) {
  const Target& first = selected.front().configured.target;
  for (const TargetOutcome& other : selected) {
    const Target& target = other.configured.target;
    if (target.name == first.name && target.script == first.script) continue;
    throw SetupError(fmt::format("`shardlens compare` takes one target, and got `{}` and `{}`",
                                 selected.front().name, other.name),
                     fmt::format("name one, as in `shardlens compare {} --vary ...`", first.name));
  }
}

class CompareCommand : public Command {
 public:
  Syntax syntax() override {
    Syntax syntax{
        .name = "compare",
        .summary = "Run the script over several settings, and rank those that fit by speed",
        .options = {{.name = "--vary",
                     .help = "Values to put in place of {NAME} in the script's arguments",
                     .value = &variables_,
                     .value_name = "NAME=A,B,C"},
                    {.name = "--format",
                     .help = "How the ranking is written",
                     .value = &format_,
                     .choices = {"full", "json", "csv"}},
                    {.name = "--plot",
                     .help = "Also draw speed against memory, as SVG",
                     .value = &plot_,
                     .value_name = "FILE"}},
        .examples = {"shardlens compare train.py --world-size 64 --vary tp=1,2,4 --vary batch=1,2 "
                     "-- --tp {tp} --batch {batch}",
                     "shardlens compare large --world-size 64,128 --gpu h200 --format csv"}};
    targets_.add_to(syntax);
    return syntax;
  }

  ExitStatus run() override {
    const std::vector<Variable> variables = parse_variables(variables_);
    const std::vector<Combination> combinations = combine(variables, targets_.count_world_sizes());
    const std::vector<TargetOutcome> sizes = targets_.select();
    require_one_target(sizes);
    check_placeholders(sizes.front().configured.target, variables);
    if (variables.empty() && sizes.size() == 1) {
      throw SetupError("there is nothing to compare",
                       "give --vary NAME=A,B with {NAME} in the script's arguments, or "
                       "--world-size N,M");
    }
    if (!plot_.empty()) check_destination(plot_, "the plot", "--plot meshes.svg");

    Sweep sweep(targets_, sizes, combinations);
    const std::vector<ComparedRun> runs = sweep.rank();
    const std::string& gpu = sizes.front().configured.settings.hardware.name;
    write_stdout(format_ == "json"  ? render_ranking_json(runs)
                 : format_ == "csv" ? render_ranking_csv(runs)
                                    : render_ranking(runs, gpu, Palette::of(STDOUT_FILENO)));
    if (!plot_.empty()) {
      write_file_atomically(std::filesystem::absolute(plot_), render_ranking_plot(runs, gpu));
    }
    const Outcome failed = sweep.failures();
    print_failures(failed);
    if (!failed.complete()) return ExitStatus::kFailed;
    return runs.front().figures ? ExitStatus::kClean : ExitStatus::kFindings;
  }

 private:
  TargetOptions targets_;
  std::vector<std::string> variables_;
  std::string format_ = "full";
  std::string plot_;
};

}  // namespace

std::unique_ptr<Command> compare_command() { return std::make_unique<CompareCommand>(); }

}  // namespace shardlens::cli
