#include "server/lsp/findings.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

namespace shardlens::lsp {
namespace {

using namespace std::string_view_literals;

constexpr std::array kRulesOfDynamo = {"graph-break"sv, "recompile"sv};
constexpr std::array kRulesOfAllRanks = {"collective-mismatch"sv,  "wrong-gradient"sv,
                                         "partial-escape"sv,       "replica-divergence"sv,
                                         "broken-tie"sv,           "same-samples"sv,
                                         "checkpoint-collision"sv, "incomplete-checkpoint"sv,
                                         "unshared-skip"sv};
constexpr std::array kRulesOfAllStages = {"export-failure"sv, "wrong-result"sv,
                                          "unused-suppression"sv, kCaptureFailure};

bool lists(const auto& rules, const Diagnostic& diagnostic) {
  return std::ranges::find(rules, diagnostic.rule) != rules.end();
}

}  // namespace

void Findings::accept(const Verdict& verdict) {
  std::vector<Finding> shown;
  for (const Diagnostic& diagnostic : verdict.diagnostics) {
    shown.push_back({diagnostic, verdict.provenance});
  }
  const auto carry = [&](const Finding& finding) {
    const bool repeated = std::ranges::any_of(shown, [&](const Finding& other) {
      return other.provenance == finding.provenance && other.diagnostic == finding.diagnostic;
    });
    if (repeated || finding.provenance->generation == verdict.provenance->generation) return;
    shown.push_back({finding.diagnostic, finding.provenance, true});
  };
  for (const Finding& finding : shown_) {
    if (is_awaited(finding.diagnostic, verdict)) carry(finding);
  }
  if (verdict.ending != Trace::Ending::kFinished) std::ranges::for_each(of_finished_run_, carry);

  shown_ = std::move(shown);
  if (verdict.ending == Trace::Ending::kFinished) {
    of_finished_run_ = shown_;
    std::erase_if(of_finished_run_, [](const Finding& finding) {
      return finding.diagnostic.rule == kCaptureFailure;
    });
  }
  if (verdict.finished) expected_ranks_.clear();
  expected_ranks_.insert(verdict.ended_ranks.begin(), verdict.ended_ranks.end());
}

bool Findings::is_awaited(const Diagnostic& diagnostic, const Verdict& verdict) const {
  if (verdict.finished) return false;
  if (lists(kRulesOfAllStages, diagnostic)) return true;
  if (lists(kRulesOfDynamo, diagnostic)) return !verdict.dynamo_ended;
  if (lists(kRulesOfAllRanks, diagnostic)) {
    return !std::ranges::includes(verdict.ended_ranks, expected_ranks_);
  }
  return !verdict.ended_ranks.contains(diagnostic.ranks.empty() ? 0 : diagnostic.ranks.front());
}

}  // namespace shardlens::lsp
