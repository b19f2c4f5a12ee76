#include "server/analysis/validation/step_differences.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/validation/operators.h"
#include "server/analysis/validation/step_reasons.h"

namespace shardlens::validation {
namespace {

class Explainer {
 public:
  Explainer(const StepContext& context, const StepDifference& difference)
      : context_(context),
        difference_(difference),
        rank_(context.alignment.first()),
        part_(difference.copy->parts.front()),
        settled_(initialization_of(rank_)) {
    settled_.insert(context.run.batches.accounted.begin(), context.run.batches.accounted.end());
    std::vector<Numbers> losses;
    for (const Dataflow* rank : context.alignment.ranks) {
      if (const std::vector<Piece> own = losses_of(*rank); !own.empty()) {
        losses.push_back(context.values[own.front()]);
      }
    }
    has_own_losses_ = context.values.backend().distinct(losses).size() != 1;
  }

  void explain(Judgement& judgement) {
    // A loss is off by far less than its gradient.
    constexpr double kShareOfTheLoss = 0.01;
    Match match{difference_.comparison, {}};
    if (context_.wrong_loss) match.comparison.error *= kShareOfTheLoss;
    std::vector<Id> origins = context_.wrong_loss ? origins_of_loss() : origins_of_result();
    // Ops that run more often on one rank have no counterparts.
    if (context_.run.batches.take_turns) origins.clear();
    Trail trail = follow_back(origins, match, context_.alignment, context_.values,
                              [this](Id node, const Match* own) { return weigh(node, own); });
    const StepReasons reasons(context_, difference_, trail, settled_);
    if (const std::optional<Gap> gap = reasons.find()) {
      judgement.gaps.push_back({"the step", gap->reason});
      judgement.is_final = !gap->covered;
      return;
    }
    if (!context_.wrong_loss && context_.has_losses && has_later_cause(trail)) {
      std::erase_if(trail.differing, [this](const auto& each) {
        return is_forward(each.first) ||
               (is_multiple(difference_.comparison) && !is_multiple(each.second.comparison));
      });
    }
    judgement.divergence = divergence(trail);
  }

 private:
  [[nodiscard]] bool is_forward(Id node) const {
    const Phase phase = rank_.context(node).phase;
    return phase == Phase::kSetup || phase == Phase::kForward;
  }

  /// In half precision a loss may hide a wrong forward pass within its rounding.
  [[nodiscard]] bool has_later_cause(const Trail& trail) const {
    return trail.differing.empty() || !context_.values.precision().is_coarse() ||
           is_multiple(difference_.comparison);
  }

  [[nodiscard]] bool is_multiple(const Comparison& comparison) const {
    return ranks_factor(comparison, context_.alignment.ranks.size()) != 0;
  }

  /// A rank's mean over its own samples has a gradient that is larger by the number of ranks.
  [[nodiscard]] Weight weigh(Id node, const Match* match) const {
    if (settled_.contains(node)) return Weight::kRight;
    if (match == nullptr) return Weight::kUnknown;
    const Phase phase = rank_.context(node).phase;
    if (!is_forward(node) && has_own_losses_ && is_multiple(match->comparison)) {
      return Weight::kRight;
    }
    // Of a parameter that no optimizer holds, only the end of the run is compared.
    if (part_.parameter->kind != Parameter::Kind::kHeld && phase != Phase::kOptimizer &&
        rank_.context(node).step > 0) {
      return Weight::kUnknown;
    }
    // Rows that are flattened on each rank lie in another order than the whole's.
    const Node& own = rank_[node];
    const Trace& trace = rank_.trace();
    if (own.call != nullptr && has_trait(*own.call, Trait::kReshapes) &&
        own.outputs.front().local->shape.size() <
            trace.type_of(trace.inputs(trace.ops[own.op]).front()).shape.size()) {
      return Weight::kUnknown;
    }
    return Weight::kWrong;
  }

  [[nodiscard]] std::vector<Id> origins_of_loss() const {
    std::vector<Id> origins;
    for (const Piece& loss : losses_of(rank_)) {
      if (rank_.context(loss.origins.back()).step == context_.wrong_loss) {
        std::ranges::copy(loss.origins, std::back_inserter(origins));
      }
    }
    return origins;
  }

  [[nodiscard]] Piece piece_of(const Counterparts::Part& part) const {
    return part.rank->piece(difference_.aspect(*part.parameter).front().first);
  }

  /// On the first rank, to which the others are aligned.
  [[nodiscard]] std::vector<Id> origins_of_result() const {
    std::vector<Id> origins;
    for (const Counterparts::Copy& copy : difference_.pair->copies) {
      for (const Counterparts::Part& part : copy.parts) {
        if (part.rank == &rank_) {
          std::ranges::copy(piece_of(part).origins, std::back_inserter(origins));
        }
      }
    }
    return origins;
  }

  /// The last op that computed the result, rather than moved it. If the script did nothing to a
  /// gradient that is a multiple of the right one, the factor is in its loss.
  [[nodiscard]] Place last_place() const {
    if (const std::vector<Id> loss = origins_of_loss(); !loss.empty())
      return rank_.place(loss.back());
    const Dataflow& rank = *part_.rank;
    const std::set<Id> ancestors = rank.ancestors(piece_of(part_).origins);
    for (const Id node : std::views::reverse(ancestors)) {
      const Call* call = rank[node].call;
      const Context& context = rank.context(node);
      if (call == nullptr || call->kind == Call::Kind::kView || context.frame == kNone) continue;
      const std::vector<Piece> losses = losses_of(rank);
      const bool is_automatic = !context.agent.empty() || context.phase == Phase::kBackward;
      if (difference_.is_gradient && is_automatic && !difference_.between_replicas &&
          difference_.comparison.factor != 0 && !losses.empty() && scales_all()) {
        return rank.place(losses.front().origins.back());
      }
      return rank.place(node);
    }
    return rank.place_of_context(part_.parameter->updates[difference_.update].context);
  }

  [[nodiscard]] bool scales_all() const {
    return has_common_factor(context_, difference_, difference_.comparison.factor);
  }

  [[nodiscard]] std::string cause(bool is_in_forward) const {
    if (is_in_forward) return "";
    if (difference_.between_replicas) return difference_.is_gradient ? "unreduced" : "drift";
    if (!difference_.is_gradient) return "update";
    return is_multiple(difference_.comparison) ? "scale" : "gradient";
  }

  [[nodiscard]] Divergence divergence(const Trail& trail) const {
    const Counterparts& pair = *difference_.pair;
    const std::string name =
        pair.alone.size() > 1 ? "a parameter" : spell_parameter(*context_.run.alone, pair.first());
    const std::string when = context_.step > 0 ? fmt::format(" in step {}", context_.step + 1) : "";
    const Result result{
        fmt::format("the {} of {}{}", difference_.is_gradient ? "gradient" : "update", name, when),
        last_place()};
    Match match{difference_.comparison,
                Sharding::plain({part_.rank->rank()}, Placement::Kind::kReplicate)};
    if (pair.is_pooled) match.comparison.element.clear();
    Divergence found = first_divergence(trail, rank_, result, match, ReferenceKind::kScript);
    found.details["cause"] =
        cause(!found.operation.empty() && found.place.phase <= Phase::kForward);
    return found;
  }

  const StepContext& context_;
  const StepDifference& difference_;
  const Dataflow& rank_;
  const Counterparts::Part& part_;
  bool has_own_losses_ = false;  ///< The ranks' differ.
  std::set<Id> settled_;         ///< Nodes whose numbers the script on one rank has too.
};

}  // namespace

void explain_difference(const StepContext& context, const StepDifference& difference,
                        Judgement& judgement) {
  Explainer(context, difference).explain(judgement);
}

}  // namespace shardlens::validation
