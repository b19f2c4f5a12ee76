#include "server/cli/baseline/gate.h"

#include <fmt/format.h>

#include "server/analysis/wording.h"
#include "server/cli/baseline/comparison.h"
#include "server/cli/output/escape.h"
#include "server/workspace/files.h"
#include "server/workspace/setup_error.h"

namespace shardlens::cli {
namespace {

Baseline::key_type key_of(const TargetOutcome& outcome) {
  const Target& target = outcome.configured.target;
  const std::string suffix = fmt::format("@{}", target.world_size);
  const bool plain = outcome.name == target.name || outcome.name == target.name + suffix;
  return {printable(plain ? target.name : outcome.name), target.world_size};
}

/// A run that stopped early lacks collectives, which would pass for an improvement.
bool ran_to_its_end(const TargetOutcome& target) {
  const Trace* trace = target.first_rank();
  return trace && trace->ending == Trace::Ending::kFinished;
}

/// With `runtime-error` suppressed or turned down, nothing else would fail the call.
void pass_over(TargetOutcome& target) {
  const std::string cause = "not compared, since the script did not run to its end";
  target.remarks.push_back("baseline: " + cause);
  const std::vector<Diagnostic>& found = target.analysis.diagnostics;
  if (!target.failures().empty() || (!found.empty() && found.front().severity == Severity::kError))
    return;
  target.capture.failures.push_back(
      {"the baseline was " + cause, "mend the exception that ends it", {target.capture.script}});
}

}  // namespace

BaselineGate::BaselineGate(const std::filesystem::path& file, bool update)
    : file_(std::filesystem::absolute(file)), update_(update) {
  if (std::filesystem::exists(file_)) {
    baseline_ = parse_baseline(read_file(file_), file_);
  } else if (!update) {
    throw SetupError(fmt::format("the baseline {} does not exist", file.string()),
                     "add --update-baseline to write it");
  } else if (!std::filesystem::is_directory(file_.parent_path())) {
    throw SetupError(fmt::format("the folder {} does not exist", file_.parent_path().string()),
                     "create it, or keep the baseline elsewhere");
  }
}

void BaselineGate::apply(Outcome& outcome) {
  if (update_) record(outcome);
  for (TargetOutcome& target : outcome.targets) {
    if (ran_to_its_end(target)) {
      compare(target, outcome);
    } else {
      pass_over(target);
    }
  }
}

void BaselineGate::record(Outcome& outcome) {
  for (const TargetOutcome& target : outcome.targets) {
    if (ran_to_its_end(target) && target.failures().empty()) continue;
    throw SetupError(
        fmt::format("the baseline was not written, since `{}` did not run to its end", target.name),
        "mend what stopped it, and run this again");
  }
  for (const TargetOutcome& target : outcome.targets) {
    baseline_[key_of(target)] = snapshot(target, Places(outcome, target.root));
  }
  write_file_atomically(file_, render_baseline(baseline_));
}

void BaselineGate::compare(TargetOutcome& target, const Outcome& outcome) const {
  const auto key = key_of(target);
  const auto entry = baseline_.find(key);
  const int steps = target.analysis.cost.steps;
  if (entry == baseline_.end() || entry->second.steps != steps) {
    const std::string name = fmt::format("`{}` on {}", key.first, count_of(key.second, "rank"));
    target.capture.failures.push_back(
        {entry == baseline_.end() ? fmt::format("the baseline has no entry for {}", name)
                                  : fmt::format("the baseline has {} of {}, and this run has {}",
                                                count_of(entry->second.steps, "step"), name, steps),
         "record it with --update-baseline",
         {file_.string()}});
    return;
  }
  compare_with_baseline(target, entry->second, Places(outcome, target.root));
  if (update_) target.remarks.back() = "baseline: updated";
}

}  // namespace shardlens::cli
