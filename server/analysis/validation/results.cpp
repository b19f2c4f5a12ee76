#include "server/analysis/validation/results.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include <fmt/format.h>

namespace shardlens::validation {
namespace {

class ResultJudge {
 public:
  ResultJudge(const std::vector<Result>& results, const Values& values)
      : results_(results), values_(values), backend_(values.backend()) {}

  /// Counts a result that agrees, and returns nothing for it.
  std::optional<Explanation> judge(const Result& result, const Explain& explain,
                                   Judgement& judgement) {
    std::vector<Numbers> terms;
    for (const Result::Term& term : result.terms) {
      if (!terms.empty() && term.numbers.shape != terms.front().shape) {
        return "the references of its batches give it different shapes";
      }
      terms.push_back(term.numbers);
    }
    const Numbers expected = total_of(std::move(terms), result.divisor);
    const std::optional<Match> match = values_.match(result.pieces, expected, result.may_be_partial,
                                                     [&] { return disturbed(result); });
    if (!match) {
      return fmt::format("it has the shape {} in the reference", spell_shape(expected.shape));
    }
    if (match->comparison.differs()) return explain(result, *match);
    if (match->comparison.outcome == Comparison::Outcome::kAgrees) {
      judgement.error = std::max(judgement.error, match->comparison.error);
    } else if (!result.gradient_of || !vanishes(expected, *match)) {
      return "it is not a number, or no larger than its rounding error";
    }
    ++(result.gradient_of ? judgement.gradients : judgement.values);
    return std::nullopt;
  }

  void release() {
    for (auto& [reference, runs] : disturbed_) std::ranges::for_each(runs, &Values::release);
  }

 private:
  std::vector<Numbers> disturbed(const Result& result) {
    std::vector<Numbers> variants;
    for (int run = 0; run < kDisturbedRuns; ++run) {
      std::vector<Numbers> terms;
      for (const Result::Term& term : result.terms) {
        terms.push_back(disturbed_runs(*term.reference)[run][term.piece]);
      }
      variants.push_back(total_of(std::move(terms), result.divisor));
    }
    return variants;
  }

  const std::vector<Values>& disturbed_runs(const Dataflow& reference) {
    std::vector<Values>& runs = disturbed_[&reference];
    if (!runs.empty()) return runs;
    std::vector<Piece> wanted;
    for (const Result& result : results_) {
      for (const Result::Term& term : result.terms) {
        if (term.reference == &reference) wanted.push_back(term.piece);
      }
    }
    runs.assign(kDisturbedRuns, values_of(backend_, reference));
    for (Values& run : runs) run.execute(wanted, Execution::Mode::kDisturbed);
    return runs;
  }

  /// The gradient of a bias that a softmax ignores is zero, but for its rounding error.
  bool vanishes(const Numbers& expected, const Match& match) {
    if (!floor_) {
      std::vector<Numbers> gradients;
      for (const Result& result : results_) {
        for (const Result::Term& term : result.terms) {
          if (result.gradient_of) gradients.push_back(term.numbers);
        }
      }
      const Magnitude most =
          std::ranges::max(backend_.magnitudes(gradients), {}, &Magnitude::largest);
      floor_ = backend_.tolerance(values_.precision()) * most.largest;
    }
    const double largest = backend_.magnitudes({expected}).at(0).largest;
    return largest + std::abs(match.comparison.found) <= *floor_;
  }

  const std::vector<Result>& results_;
  const Values& values_;
  Backend& backend_;
  std::map<const Dataflow*, std::vector<Values>> disturbed_;
  std::optional<double> floor_;
};

}  // namespace

void judge_results(const std::vector<Result>& results, const Values& values, const Explain& explain,
                   Judgement& judgement) {
  ResultJudge judge(results, values);
  std::vector<Gap> gaps;
  std::map<std::string, std::set<std::string>> subjects;
  for (const Result& result : results) {
    std::optional<Explanation> explanation = judge.judge(result, explain, judgement);
    if (!explanation) continue;
    if (auto* divergence = std::get_if<Divergence>(&*explanation)) {
      judgement.divergence = std::move(*divergence);
      break;
    }
    const std::string& reason = std::get<std::string>(*explanation);
    if (subjects[reason].empty()) gaps.push_back({result.subject, reason, result.place});
    subjects[reason].insert(result.subject);
  }
  judge.release();
  if (judgement.divergence) return;
  for (Gap& gap : gaps) {
    if (const std::size_t more = subjects[gap.reason].size() - 1; more > 0) {
      gap.subject += fmt::format(" and {} more", more);
    }
    judgement.gaps.push_back(std::move(gap));
  }
}

}  // namespace shardlens::validation
