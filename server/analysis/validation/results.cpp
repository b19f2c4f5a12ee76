#include "server/analysis/validation/results.h"

#include <algorithm>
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
      if (result.gradient_of && backend_.magnitudes({expected}).at(0).norm == 0) {
        return kZeroProvesNothing;
      }
      judgement.error = std::max(judgement.error, match->comparison.error);
    } else if (!result.gradient_of || !vanishes(result, expected)) {
      return "it is not a number, or no larger than its rounding error";
    }
    ++(result.gradient_of ? judgement.gradients : judgement.values);
    return std::nullopt;
  }

  void release() {
    for (auto& [reference, runs] : disturbed_) runs.release();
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
    std::vector<Piece> wanted;
    for (const Result& result : results_) {
      for (const Result::Term& term : result.terms) {
        if (term.reference == &reference) wanted.push_back(term.piece);
      }
    }
    return disturbed_.try_emplace(&reference, backend_, reference, wanted).first->second.runs();
  }

  [[nodiscard]] bool vanishes(const Result& result, const Numbers& expected) const {
    std::vector<Numbers> gradients;
    for (const Result& other : results_) {
      for (const Result::Term& term : other.terms) {
        if (other.gradient_of) gradients.push_back(term.numbers);
      }
    }
    std::vector<Numbers> tensors = {expected};
    for (const auto& [rank, piece] : result.pieces) tensors.push_back(values_[piece]);
    return is_rounding_of_zero(values_, gradients, tensors);
  }

  const std::vector<Result>& results_;
  const Values& values_;
  Backend& backend_;
  std::map<const Dataflow*, DisturbedRuns> disturbed_;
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
