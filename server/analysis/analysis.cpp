#include "server/analysis/analysis.h"

#include <algorithm>
#include <cstddef>
#include <future>
#include <iterator>
#include <map>
#include <tuple>
#include <utility>

#include "server/analysis/estimate/estimate.h"
#include "server/analysis/evidence.h"
#include "server/analysis/rule.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/suppressions.h"
#include "server/analysis/validation/rule_findings.h"
#include "server/analysis/variance/variance.h"

namespace shardlens {
namespace {

bool comes_first(const Diagnostic& left, const Diagnostic& right) {
  return std::tie(left.severity, left.location) < std::tie(right.severity, right.location);
}

/// False when the rule is off.
bool apply_severity(Diagnostic& diagnostic, const Settings& settings) {
  const auto configured = settings.severities.find(diagnostic.rule);
  if (configured == settings.severities.end()) {
    return true;
  }
  diagnostic.severity = configured->second.value_or(diagnostic.severity);
  return configured->second.has_value();
}

Findings merge(Findings findings, const Evidence& evidence) {
  Findings merged;
  std::map<std::pair<Location, std::string>, std::size_t> positions;
  for (Diagnostic& finding : findings) {
    if (finding.location.file.empty()) {
      finding.location = {evidence.capture().script, {}};
    }
    const auto [entry, fresh] =
        positions.try_emplace({finding.location, finding.message}, merged.size());
    if (fresh) {
      merged.push_back(std::move(finding));
      continue;
    }
    Diagnostic& first = merged[entry->second];
    first.severity = std::min(first.severity, finding.severity);
    first.ranks.insert(first.ranks.end(), finding.ranks.begin(), finding.ranks.end());
  }
  for (Diagnostic& finding : merged) {
    std::ranges::sort(finding.ranks);
    finding.ranks.erase(std::ranges::unique(finding.ranks).begin(), finding.ranks.end());
  }
  return merged;
}

/// What the rule found in a validation's own recordings, at other places than in the capture's.
void add_validated(const Rule& rule, const Trace& validation, Findings& findings) {
  Findings validated = validation::findings_in(validation, "finding");
  std::erase_if(validated, [&](const Diagnostic& found) {
    return found.rule != rule.name ||
           std::ranges::count(findings, found.location, &Diagnostic::location) > 0;
  });
  std::ranges::move(validated, std::back_inserter(findings));
}

void run_rule(const Rule& rule, const Evidence& evidence, std::vector<Diagnostic>& diagnostics) {
  if (rule.check == nullptr) {
    return;
  }
  Findings findings;
  rule.check(evidence, findings);
  if (rule.is_silent_fault && evidence.capture().validation) {
    add_validated(rule, *evidence.capture().validation, findings);
  }
  // To hide why a run is incomplete would leave an exit status with no cause.
  const bool can_hide = &rule != &rules::kSimulationLimit;
  for (Diagnostic& finding : merge(std::move(findings), evidence)) {
    finding.rule = rule.name;
    if (can_hide &&
        (evidence.suppressions().hide(finding) || !apply_severity(finding, evidence.settings()))) {
      continue;
    }
    if (can_hide && &rule != &rules::kUnusedSuppression) {
      if (auto fix = evidence.suppressions().fix_for(finding)) {
        finding.fixes.push_back(std::move(*fix));
      }
    }
    diagnostics.push_back(std::move(finding));
  }
}

}  // namespace

Analysis analyze(const Capture& capture, const Settings& settings) {
  // The estimate takes about as long as all rules. Evidence is not shared between threads.
  auto estimate =
      std::async(std::launch::async, [&] { return estimate_step(Evidence(capture, settings)); });
  const Evidence evidence(capture, settings);
  Analysis analysis{.complete = evidence.complete()};
  for (const Rule* rule : all_rules()) {
    run_rule(*rule, evidence, analysis.diagnostics);
  }
  std::ranges::stable_sort(analysis.diagnostics, comes_first);
  if (!evidence.ranks().empty() && evidence.ranks().front()->rank == 0) {
    const Trace& trace = *evidence.ranks().front();
    const StepParts parts(trace);
    analysis.collectives = summarize_collectives(trace, parts);
    analysis.cost = estimate_cost(analysis.collectives, parts.steps, settings);
    analysis.memory = evidence.memory(trace);
    analysis.estimate = estimate.get();
    analysis.variations = {capture.ranks.at(0), evidence.variance().of_first_rank};
  }
  return analysis;
}

void add_diagnostic(std::vector<Diagnostic>& diagnostics, Diagnostic diagnostic,
                    const Settings& settings) {
  if (apply_severity(diagnostic, settings)) {
    const auto place = std::ranges::upper_bound(diagnostics, diagnostic, comes_first);
    diagnostics.insert(place, std::move(diagnostic));
  }
}

}  // namespace shardlens
