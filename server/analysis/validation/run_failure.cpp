#include "server/analysis/validation/run_failure.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/suppressions.h"
#include "server/analysis/validation/rule_findings.h"
#include "server/analysis/wording.h"

namespace shardlens::validation {
namespace {

std::optional<RunFailure> own_failure(const Recording& rank) {
  for (const Fact& fact : rank.trace->facts) {
    if (fact.kind == "exception" || fact.kind == "limit" ||
        (fact.kind == "degraded" && fact.flag("essential"))) {
      return RunFailure{rank.trace.get(), &fact};
    }
  }
  return std::nullopt;
}

/// A finding that is only a note, or that the user has silenced, counts if the ranks did get stuck.
std::optional<Diagnostic> find_mismatch(const Run& run) {
  Capture capture{.world_size = static_cast<int>(run.size()), .finished = true};
  for (const Recording& rank : run) capture.ranks[rank.trace->rank] = rank.trace;
  const Settings settings;
  const Evidence evidence(capture, settings);
  Findings findings;
  if (run.size() > 1) rules::kCollectiveMismatch.check(evidence, findings);
  const auto stuck = std::ranges::find_if(run, &Recording::derailed);
  for (Diagnostic& finding : findings) {
    finding.rule = rules::kCollectiveMismatch.name;
    const bool stands =
        finding.severity == Severity::kError && !evidence.suppressions().hide(finding);
    if (stands || stuck != run.end()) return std::move(finding);
  }
  if (stuck == run.end()) return std::nullopt;
  return Diagnostic{
      .severity = Severity::kError,
      .message = fmt::format("rank {} makes a call that no other rank's fits", stuck->trace->rank),
      .help = {"make the same calls on every rank of a group, and in the same order"},
      .ranks = {stuck->trace->rank}};
}

}  // namespace

std::optional<RunFailure> find_failure(const Run& run) {
  // A rank that fails leaves the others to go on with made-up values, and they may fail of those.
  std::optional<RunFailure> secondary;
  for (const Recording& rank : run) {
    std::optional<RunFailure> failure = own_failure(rank);
    if (failure && !rank.derailed && !rank.got_made_up) return failure;
    if (!secondary) secondary = std::move(failure);
  }
  std::optional<Diagnostic> mismatch = find_mismatch(run);
  if (!mismatch) return secondary;
  return RunFailure{run.front().trace.get(), nullptr, std::move(*mismatch)};
}

std::string RunFailure::clause() const {
  if (fact == nullptr) return mismatch.message;
  if (fact->kind != "exception") return first_line(fact->text("message"));
  return "the script does not get past " + Place{rank, fact->frame}.line();
}

void RunFailure::add_to(Report& report) const {
  if (fact != nullptr) {
    report.add(*rank, *fact);
    return report.end(fact->kind == "exception" ? Trace::Ending::kRaised : Trace::Ending::kStopped);
  }
  add_finding(report, "mismatch", mismatch, *rank);
}

std::optional<Diagnostic> mismatch_of(const Trace& validation) {
  std::vector<Diagnostic> found = findings_in(validation, "mismatch");
  return found.empty() ? std::nullopt : std::optional(std::move(found.back()));
}

}  // namespace shardlens::validation
