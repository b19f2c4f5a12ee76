#include "server/cli/outcome.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "server/analysis/lost_features.h"

namespace shardlens::cli {
namespace {

/// Merges equal diagnostics of different targets, and sorts them.
class FindingSet {
 public:
  void add(const Diagnostic& diagnostic, const std::string& target) {
    // A failure without a line, such as a missing torch, is the same for any script.
    const bool general = diagnostic.rule.empty() && diagnostic.location.range.begin.line < 1;
    const Key key{diagnostic.severity, general ? Location{} : diagnostic.location, diagnostic.rule,
                  diagnostic.message};
    auto& [first, targets] = findings_.try_emplace(key, Finding{diagnostic}).first->second;
    if (first.location != diagnostic.location) first.location = {};
    if (!target.empty() && (targets.empty() || targets.back() != target)) targets.push_back(target);
  }

  void add(const CaptureFailure& failure, const std::string& target) {
    Diagnostic diagnostic{
        .severity = Severity::kError, .message = failure.message, .location = failure.location};
    if (!failure.help.empty()) diagnostic.help = {failure.help};
    add(diagnostic, target);
  }

  std::vector<Finding> take() {
    std::vector<Finding> sorted;
    for (auto& [key, finding] : findings_) sorted.push_back(std::move(finding));
    return sorted;
  }

 private:
  using Key = std::tuple<Severity, Location, std::string, std::string>;
  std::map<Key, Finding> findings_;
};

void add_limits(const Trace* trace, std::vector<CaptureFailure>& failures) {
  if (!trace) return;
  for (const Fact& fact : trace->facts) {
    if (fact.kind != "limit") continue;
    CaptureFailure limit{fact.text("message"), fact.text("help"),
                         trace->location_of_frame(fact.frame)};
    const bool known = std::ranges::any_of(failures, [&](const CaptureFailure& other) {
      return other.message == limit.message && other.location == limit.location;
    });
    if (!known) failures.push_back(std::move(limit));
  }
}

}  // namespace

const Trace* TargetOutcome::first_rank() const {
  const auto found = capture.ranks.find(0);
  return found == capture.ranks.end() ? nullptr : found->second.get();
}

std::vector<CaptureFailure> TargetOutcome::failures() const {
  std::vector<CaptureFailure> found = capture.failures;
  for (const LostFeature& lost : lost_features(capture)) {
    if (lost.essential) found.push_back({lost.message, kHelpWithLostFeature, {capture.script, {}}});
  }
  if (analysis.complete) return found;
  for (const auto& [rank, trace] : capture.ranks) add_limits(trace.get(), found);
  add_limits(capture.dynamo.get(), found);
  add_limits(capture.exported.get(), found);
  add_limits(capture.validation.get(), found);
  if (found.empty()) {
    found.push_back({"the run was cut short, so part of the script is unchecked",
                     "the notes on this target tell where it stopped"});
  }
  return found;
}

std::vector<Finding> Outcome::findings() const {
  FindingSet set;
  for (const TargetOutcome& target : targets) {
    for (Diagnostic diagnostic : target.analysis.diagnostics) {
      if (diagnostic.location.file.empty()) diagnostic.location = {target.capture.script, {}};
      set.add(diagnostic, target.name);
    }
  }
  return set.take();
}

std::vector<Finding> Outcome::all_failures() const {
  FindingSet set;
  for (const CaptureFailure& failure : failures) set.add(failure, "");
  for (const TargetOutcome& target : targets) {
    for (const CaptureFailure& failure : target.failures()) set.add(failure, target.name);
  }
  return set.take();
}

ExitStatus Outcome::exit_status() const {
  if (!complete()) return ExitStatus::kFailed;
  for (const TargetOutcome& target : targets) {
    for (const Diagnostic& diagnostic : target.analysis.diagnostics) {
      if (fails(diagnostic.severity)) return ExitStatus::kFindings;
    }
  }
  return ExitStatus::kClean;
}

}  // namespace shardlens::cli
