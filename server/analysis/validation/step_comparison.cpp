#include "server/analysis/validation/step_comparison.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/validation/alignment.h"
#include "server/analysis/validation/printed_values.h"
#include "server/analysis/validation/step_differences.h"

namespace shardlens::validation {
namespace {

using Outcome = Comparison::Outcome;

enum class Subject : std::uint8_t { kUnclipped, kGradient, kChange };

class StepComparison {
 public:
  StepComparison(const Ranks& ranks, const Values& ours, const WholeBatchRun& run,
                 bool modules_agree)
      : ranks_(ranks),
        ours_(ours),
        run_(run),
        alone_(*run.alone),
        backend_(ours.backend()),
        alignment_(ranks, &alone_),
        modules_agree_(modules_agree),
        disturbed_(backend_, alone_, pieces_of_step(alone_)) {}

  Judgement judge(const Sources& sources) {
    std::size_t updates = 0;
    for (const Counterparts& pair : run_.parameters.pairs) {
      if (!pair.have_equally_many_updates()) throw Incomparable("it takes another number of steps");
      if (pair.first().kind == Parameter::Kind::kHeld) updates = std::max(updates, pair.updates());
    }
    compare_losses();
    bool goes_on = true;
    for (std::size_t update = 0; update < updates && goes_on; ++update) {
      goes_on = compare_all(Parameter::Kind::kHeld, update, update + 1 == updates);
    }
    if (goes_on && compare_all(Parameter::Kind::kTrainable, 0, true)) {
      note_what_proved_nothing();
      compare_printed_values(alignment_, ours_, run_.batches, sources, judgement_);
    }
    const std::size_t steps = std::max(updates, losses_.size());
    if (steps > 1) judgement_.subject = fmt::format("{} steps", steps);
    disturbed_.release();
    return std::move(judgement_);
  }

 private:
  /// A rank's loss may be the whole, a term of it, or one of the means that make it up.
  void compare_losses() {
    const auto add = [](std::map<int, std::vector<Numbers>>& by_step, const Dataflow& rank,
                        const Values& values) {
      for (const Piece& loss : losses_of(rank)) {
        by_step[rank.context(loss.origins.back()).step].push_back(values[loss]);
      }
    };
    std::map<int, std::vector<Numbers>> ours;
    std::map<int, std::vector<Numbers>> theirs;
    for (const Dataflow& rank : ranks_) add(ours, rank, ours_);
    add(theirs, alone_, run_.values);
    for (const auto& [step, terms] : ours) {
      const auto is_alike = [&](const Numbers& term) { return term.shape == terms[0].shape; };
      if (theirs[step].empty() || !std::ranges::all_of(terms, is_alike) ||
          !std::ranges::all_of(theirs[step], is_alike)) {
        continue;
      }
      bool& agrees = losses_[step];
      for (std::size_t divisor = 1; divisor <= ranks_.size() && !agrees; ++divisor) {
        if (ranks_.size() % divisor != 0) continue;
        agrees = backend_
                     .compare(total_of(terms, static_cast<double>(divisor)), total_of(theirs[step]),
                              ours_.precision(), {})
                     .outcome == Outcome::kAgrees;
      }
      judgement_.values += agrees ? 1 : 0;
    }
  }

  /// Returns whether what follows can still be compared.
  bool compare_all(Parameter::Kind kind, std::size_t update, bool is_last) {
    std::vector<const Counterparts*> pairs;
    for (const Counterparts& pair : run_.parameters.pairs) {
      if (pair.first().kind == kind && update < pair.updates()) pairs.push_back(&pair);
    }
    const auto other = std::ranges::find_if(
        pairs, [update](const Counterparts* pair) { return has_other_settings(*pair, update); });
    const auto changes_alike = [&](const Counterparts* pair) {
      return agrees(*pair, change_in(update));
    };
    // A smaller learning rate may make up for a sum of the gradients.
    if (other != pairs.end() && std::ranges::all_of(pairs, changes_alike)) {
      for (const Counterparts* pair : pairs) count(*pair, gradient_in(update), true);
      return true;
    }
    for (const Counterparts* pair : pairs) {
      if (is_clipped(*pair, update) && !compare(*pair, update, Subject::kUnclipped)) return false;
    }
    for (const Counterparts* pair : pairs) {
      if (has_gradient(*pair, update) && !compare(*pair, update, Subject::kGradient)) return false;
    }
    if (other == pairs.end()) {
      return std::ranges::all_of(pairs, [&](const Counterparts* pair) {
        return compare(*pair, update, Subject::kChange);
      });
    }
    const Counterparts::Part& part = (*other)->copies.front().parts.front();
    judgement_.gaps.push_back(
        {is_last ? "the update" : "the update and the steps after it",
         "the optimizer has other settings on one rank, such as its learning rate",
         part.rank->place_of_context(part.parameter->updates[update].context), is_last});
    note_what_proved_nothing();
    return false;
  }

  static bool has_other_settings(const Counterparts& pair, std::size_t update) {
    const auto settings = [update](const Counterparts::Part& part) -> const std::string& {
      return part.parameter->updates[update].settings;
    };
    return std::ranges::count(pair.alone, settings(pair.copies.front().parts.front()), settings) ==
           0;
  }

  [[nodiscard]] Comparison measure(const Counterparts& pair, const Aspect& aspect,
                                   const Numbers& found) {
    const Numbers expected = pair.expected(aspect, run_.values, run_.values);
    Comparison comparison = backend_.compare(found, expected, ours_.precision(), {});
    if (!comparison.differs()) return comparison;
    std::vector<Numbers> variants;
    for (const Values& run : disturbed_.runs()) {
      variants.push_back(pair.expected(aspect, run, run_.values));
    }
    return backend_.compare(found, expected, ours_.precision(), variants);
  }

  /// Zeros do not.
  bool agrees(const Counterparts& pair, const Aspect& aspect) {
    return std::ranges::all_of(pair.copies, [&](const Counterparts::Copy& copy) {
      const Numbers found = pair.of_copy(copy, aspect, ours_, ours_);
      return backend_.magnitudes({found}).at(0).norm > 0 &&
             measure(pair, aspect, found).outcome == Outcome::kAgrees;
    });
  }

  static bool has_gradient(const Counterparts& pair, std::size_t update) {
    const auto has_one = [update](const Counterparts::Part& part) {
      return part.parameter->updates[update].gradient.has_value();
    };
    return std::ranges::any_of(pair.alone, has_one) ||
           std::ranges::any_of(pair.copies, [&](const Counterparts::Copy& copy) {
             return std::ranges::any_of(copy.parts, has_one);
           });
  }

  static bool is_clipped(const Counterparts& pair, std::size_t update) {
    const auto was_clipped = [update](const Counterparts::Part& part) {
      return part.parameter->updates[update].unclipped.has_value();
    };
    return std::ranges::any_of(pair.alone, was_clipped) &&
           std::ranges::any_of(pair.copies.front().parts, was_clipped);
  }

  bool compare(const Counterparts& pair, std::size_t update, Subject subject) {
    const bool is_gradient = subject != Subject::kChange;
    Aspect aspect = is_gradient ? gradient_in(update) : change_in(update);
    if (subject == Subject::kUnclipped) aspect = unclipped_gradient_in(update);
    const Numbers expected = pair.expected(aspect, run_.values, run_.values);
    std::vector<Numbers> copies;
    for (const auto& copy : pair.copies) copies.push_back(pair.of_copy(copy, aspect, ours_, ours_));
    const std::vector<int> distinct = backend_.distinct(copies);
    bool is_decided = true;
    for (const int index : distinct) {
      const Comparison comparison = measure(pair, aspect, copies[index]);
      if (is_gradient && comparison.outcome != Outcome::kAgrees &&
          vanishes(copies[index], expected, update)) {
        vanishing_.insert(&pair);
      } else if (comparison.differs() && (is_gradient || !vanishing_.contains(&pair))) {
        const bool are_unequal =
            distinct.size() > 1 &&
            backend_.compare(copies[distinct[1]], copies[0], ours_.precision(), {}).differs();
        return report(
            {&pair, &pair.copies[index], update, aspect, is_gradient, comparison, are_unequal});
      } else if (comparison.outcome != Outcome::kAgrees) {
        is_decided = false;
      } else if (is_gradient) {
        judgement_.error = std::max(judgement_.error, comparison.error);
      }
    }
    if (is_decided && subject != Subject::kUnclipped) count(pair, aspect, is_gradient);
    return true;
  }

  /// Weight decay changes a parameter whatever its gradient, so the change proves nothing then.
  void count(const Counterparts& pair, const Aspect& aspect, bool is_gradient) {
    std::vector<Numbers> each;
    for (const Counterparts::Part& part : pair.alone) {
      each.push_back(Counterparts{.alone = {part}}.expected(aspect, run_.values, run_.values));
    }
    for (std::size_t i = 0; const Magnitude magnitude : backend_.magnitudes(each)) {
      const Parameter* parameter = pair.alone[i++].parameter;
      if (magnitude.norm == 0 && !vanishing_.contains(&pair)) continue;
      ++(is_gradient ? judgement_.gradients : judgement_.updates);
      if (is_gradient || parameter->kind != Parameter::Kind::kHeld) proven_.insert(parameter);
    }
  }

  bool vanishes(const Numbers& found, const Numbers& expected, std::size_t update) {
    std::vector<Numbers> gradients;
    for (const Counterparts& pair : run_.parameters.pairs) {
      if (update < pair.updates()) {
        gradients.push_back(pair.expected(gradient_in(update), run_.values, run_.values));
      }
    }
    return is_rounding_of_zero(ours_, gradients, {found, expected});
  }

  void note_what_proved_nothing() {
    std::vector<std::string> names;
    for (const Counterparts& pair : run_.parameters.pairs) {
      for (const auto& [rank, parameter] : pair.alone) {
        const auto has_one = [](const Update& update) { return update.gradient.has_value(); };
        if (!proven_.contains(parameter) && std::ranges::any_of(parameter->updates, has_one)) {
          names.push_back(spell_parameter(*rank, *parameter));
        }
      }
    }
    if (!names.empty()) {
      judgement_.gaps.push_back(
          {fmt::format("the gradient of {}{}", names.front(),
                       names.size() > 1 ? fmt::format(" and {} more", names.size() - 1) : ""),
           kZeroProvesNothing});
    } else if (proven_.empty()) {
      judgement_.gaps.push_back({"the step", "it trains no parameter"});
    }
    judgement_.is_final = judgement_.is_final || !names.empty() || proven_.empty();
  }

  bool report(const StepDifference& difference) {
    const Counterparts::Part& part = difference.copy->parts.front();
    const int step =
        part.rank->trace().contexts[part.parameter->updates[difference.update].context].step;
    const bool is_held = part.parameter->kind == Parameter::Kind::kHeld;
    std::optional<int> wrong_loss;
    for (const auto& [own, agrees] : losses_) {
      if (!agrees && !wrong_loss && own <= (is_held ? step : 0)) wrong_loss = own;
    }
    explain_difference(
        {alignment_, ours_, run_, modules_agree_, wrong_loss, !losses_.empty(), is_held ? step : 0},
        difference, judgement_);
    return false;
  }

  const Ranks& ranks_;
  const Values& ours_;
  const WholeBatchRun& run_;
  const Dataflow& alone_;
  Backend& backend_;
  Alignment alignment_;
  bool modules_agree_;
  DisturbedRuns disturbed_;
  Judgement judgement_{ReferenceKind::kScript, "the step"};
  std::map<int, bool> losses_;  ///< By step, whether they agree.
  std::set<const Parameter*> proven_;
  std::set<const Counterparts*> vanishing_;
};

}  // namespace

Judgement compare_step(Backend& backend, const Ranks& ranks, const RunAlone& run_alone,
                       const Sources& sources, bool modules_agree) {
  Values ours = values_of(backend, ranks);
  WholeBatchRun run = run_on_whole_batch(ranks, ours, run_alone);
  Judgement judgement = StepComparison(ranks, ours, run, modules_agree).judge(sources);
  ours.release();
  run.values.release();
  return judgement;
}

}  // namespace shardlens::validation
