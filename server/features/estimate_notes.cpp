#include "server/features/estimate_notes.h"

#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/analysis/estimate/estimate.h"
#include "server/analysis/wording.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

/// `time` is the share's, already spelled.
std::string spell_share(const estimate::Share& share, const std::string& time,
                        const Estimate& whole) {
  std::vector<std::string> parts;
  if (share.seconds() > 0) {
    parts.push_back(
        fmt::format("{} ({:.0f}% of the step)", time, 100 * share.seconds() / whole.step_seconds));
  }
  if (share.held > 0) parts.push_back(spell_bytes(share.held) + " held at the peak");
  return fmt::format("{}", fmt::join(parts, "; "));
}

std::string spell_by_phase(const estimate::Share& share, const Estimate& whole) {
  std::vector<std::string> times;
  for (const auto& [seconds, phase] : {std::pair{share.forward, Phase::kForward},
                                       {share.backward, Phase::kBackward},
                                       {share.optimizer, Phase::kOptimizer}}) {
    if (seconds > 0) times.push_back(fmt::format("{} {}", spell_seconds(seconds), spell(phase)));
  }
  return fmt::format("estimate for {}: {}", whole.hardware.name,
                     spell_share(share, fmt::format("{}", fmt::join(times, ", ")), whole));
}

}  // namespace

std::string expression_estimate(const Estimate& estimate, int rank, const Location& expression) {
  const auto of_rank = estimate.ranks.find(rank);
  if (of_rank == estimate.ranks.end()) return {};
  const auto found = of_rank->second.shares.expressions.find(expression);
  if (found == of_rank->second.shares.expressions.end()) return {};
  return spell_by_phase(found->second, estimate);
}

std::vector<EstimateLens> estimate_lenses(const Estimate& estimate, int rank,
                                          const std::string& file) {
  const auto of_rank = estimate.ranks.find(rank);
  if (of_rank == estimate.ranks.end()) return {};
  std::vector<EstimateLens> lenses;
  for (const auto& [location, module] : of_rank->second.shares.modules) {
    if (location.file != file) continue;
    const estimate::Share& share = module.share;
    if (module.is_top_level) {
      lenses.push_back({location,
                        fmt::format("estimate for {}: {} a step, {}", estimate.hardware.name,
                                    spell_seconds(estimate.step_seconds),
                                    estimate.reservation().fits ? "fits" : "does not fit"),
                        fmt::format("{}; {}", spell_speed(estimate), spell_fit(estimate))});
    } else if (share.seconds() > 0 || share.held > 0) {
      lenses.push_back({location,
                        "estimate: " + spell_share(share, spell_seconds(share.seconds()), estimate),
                        spell_by_phase(share, estimate)});
    }
  }
  return lenses;
}

}  // namespace shardlens
