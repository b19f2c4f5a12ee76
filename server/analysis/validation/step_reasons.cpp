#include "server/analysis/validation/step_reasons.h"

#include <algorithm>
#include <cmath>
#include <map>

#include <fmt/format.h>

#include "server/analysis/loss_flow.h"
#include "server/analysis/validation/operators.h"

namespace shardlens::validation {
namespace {

bool is_hand_written_collective(const Dataflow& rank, Id node) {
  return rank[node].collective() != nullptr && rank.context(node).agent.empty();
}

bool is_training(const Call& call) {
  const auto flag = std::ranges::find(call.arguments, "training", &Argument::name);
  return flag != call.arguments.end() && flag->integer != 0;
}

}  // namespace

StepReasons::StepReasons(const StepContext& context, const StepDifference& difference,
                         const Trail& trail, const std::set<Id>& settled)
    : context_(context),
      difference_(difference),
      trail_(trail),
      alignment_(context.alignment),
      rank_(context.alignment.first()),
      batches_(context.run.batches) {
  std::vector<Id> results;
  for (const Piece& piece : pieces_of_step(rank_)) {
    std::ranges::copy(piece.origins, std::back_inserter(results));
  }
  nodes_ = rank_.ancestors(results, [&settled](Id node) { return settled.contains(node); });
  if (!trail.differing.empty() &&
      rank_.context(trail.differing.begin()->first).phase <= Phase::kForward) {
    first_ = trail.differing.begin()->first;
  }
}

std::optional<Gap> StepReasons::find() const {
  if (difference_.between_replicas) return about_the_replicas();
  if (std::string reason = about_the_reference(); !reason.empty()) {
    return Gap{.reason = std::move(reason), .covered = true};
  }
  if (!difference_.is_gradient && difference_.pair->first().kind == Parameter::Kind::kHeld) {
    return std::nullopt;
  }
  const bool is_multiple = ranks_factor(difference_.comparison, alignment_.ranks.size()) != 0;
  if (std::string reason = is_multiple ? about_the_factor() : about_the_forward_pass();
      !reason.empty()) {
    return Gap{.reason = std::move(reason), .covered = is_multiple};
  }
  return std::nullopt;
}

std::optional<Gap> StepReasons::about_the_replicas() const {
  const Counterparts::Part& part = difference_.copy->parts.front();
  const Dataflow& rank = *part.rank;
  const Moment initial = part.parameter->initial;
  for (const Id node : rank.nodes_in({initial.before, rank.recording().ops.end})) {
    if (is_hand_written_collective(rank, node) && !rank[node].collective()->reduce.empty() &&
        std::ranges::count(rank[node].outputs, rank.piece(initial).storage, &Piece::storage) > 0) {
      return Gap{
          .reason = fmt::format("each rank takes a step of its own, and {} averages the parameters",
                                rank.place(node).line())};
    }
  }
  return std::nullopt;
}

std::string StepReasons::about_the_reference() const {
  if (batches_.unjoined) {
    return fmt::format("the ranks' data at {} cannot be joined into one batch",
                       batches_.unjoined->line());
  }
  for (const Id node : nodes_) {
    const Node& own = rank_[node];
    const Node* theirs = alignment_.counterpart(node);
    const auto takes_another = [&own](const Node* other) { return !other->has_arguments_of(own); };
    if (theirs != nullptr &&
        (own.call == nullptr || has_trait(*own.call, Trait::kSelectsSamples)) &&
        (own.call == nullptr || own.call->kind == Call::Kind::kView) && !own.on_dtensors &&
        own.outputs.size() == 1 && theirs->outputs.size() == 1 &&
        own.outputs[0].local->shape == theirs->outputs[0].local->shape &&
        rank_.context(node).phase <= Phase::kForward &&
        std::ranges::any_of(alignment_.nodes_on_ranks(node), takes_another)) {
      return fmt::format("on one rank it still takes one rank's part at {}",
                         rank_.place(node).line());
    }
  }
  if (context_.run.alone->recording().is_shrunk && context_.modules_agree && first_ &&
      rank_.context(*first_).module != kNone) {
    return fmt::format("on one rank its model is still made for several, at {}",
                       rank_.place(*first_).line());
  }
  return "";
}

std::string StepReasons::about_the_factor() const {
  const double factor = ranks_factor(difference_.comparison, alignment_.ranks.size());
  if (factor * batches_.count == 1 && adds_up_the_loss() &&
      has_common_factor(context_, difference_, factor)) {
    return fmt::format(
        "its loss is a sum over the samples, of which the {} data-parallel ranks take the average",
        batches_.count);
  }
  // A script that has the number of ranks written in it divides by that on one rank too.
  const auto reduces = [this](Id node) { return is_hand_written_collective(rank_, node); };
  for (const Id node : nodes_) {
    const Node* theirs = alignment_.counterpart(node);
    if (theirs == nullptr || theirs->call == nullptr) continue;
    if (std::abs(divisor_of(*theirs->call).value_or(0) - factor) >= 1e-6) continue;
    const auto sums_it = [&](Id user) {
      return reduces(user) && std::ranges::count(rank_[user].parents, node) > 0;
    };
    if (context_.run.alone->recording().is_shrunk || std::ranges::any_of(nodes_, sums_it) ||
        std::ranges::any_of(rank_[node].parents, reduces)) {
      return fmt::format("on one rank it still takes {:g} for the number of ranks at {}",
                         std::max(factor, 1 / factor), rank_.place(node).line());
    }
  }
  return "";
}

/// A divisor that the script would have adapted to a larger batch, or has none, says nothing.
bool StepReasons::adds_up_the_loss() const {
  const std::vector<Piece> losses = losses_of(rank_);
  const auto is_wide = [this](Id node) {
    return rank_[node].outputs.empty() || rank_[node].outputs.front().local->elements() != 1;
  };
  return !losses.empty() &&
         std::ranges::all_of(rank_.ancestors(losses.front().origins, is_wide), [this](Id node) {
           const Node& own = rank_[node];
           const Node* theirs = alignment_.counterpart(node);
           const bool scales = own.call != nullptr && (has_trait(*own.call, Trait::kDivides) ||
                                                       has_trait(*own.call, Trait::kMultiplies));
           return own.collective() == nullptr && theirs != nullptr &&
                  (own.call == nullptr || !takes_a_mean(*own.call)) &&
                  (!scales || (batches_.are_enlarged && own.has_arguments_of(*theirs)));
         });
}

std::string StepReasons::about_the_forward_pass() const {
  const bool is_split = batches_.count > 1 && !batches_.take_turns;
  for (const Id node : nodes_) {
    const Call* call = rank_[node].call;
    if (is_split && call != nullptr && has_trait(*call, Trait::kBatchNorm) && is_training(*call)) {
      return fmt::format("the batch norm at {} sees one rank's samples, and not the whole batch",
                         rank_.place(node).line());
    }
    // In half precision, the loss may agree within its rounding.
    if ((node == first_ || context_.values.precision().is_coarse()) &&
        counts_its_own_tokens(node)) {
      return fmt::format(
          "each rank's mean at {} is over another number of tokens, so their average is not the "
          "mean over the whole batch",
          rank_.place(node).line());
    }
  }
  if (!first_) {
    return is_split && context_.wrong_loss && trail_.differing.empty()
               ? "the ranks' losses do not make up the whole batch's"
               : "";
  }
  const Node& first = rank_[*first_];
  const std::string line = rank_.place(*first_).line();
  if (context_.run.parameters.is_guessed &&
      (first.call == nullptr || first.call->kind == Call::Kind::kView)) {
    return fmt::format(
        "each rank draws its own shard of a weight, and {} takes those in another "
        "order than one rank would",
        line);
  }
  if (is_split && mixes_samples(*first_) && !(context_.wrong_loss && means_the_whole_batch())) {
    return fmt::format(
        "`{}` at {} looks at one rank's samples together, and not at the whole batch",
        spell_operation(first.name), line);
  }
  const bool chooses = first.call != nullptr && (has_trait(*first.call, Trait::kIndicesFirst) ||
                                                 has_trait(*first.call, Trait::kIndicesSecond));
  if (chooses && mixes_samples(*first_)) {
    return fmt::format("`{}` at {} chooses between numbers that only rounding tells apart",
                       spell_operation(first.name), line);
  }
  return "";
}

std::vector<Pieces> StepReasons::operands_of(Id node) const {
  std::vector<Pieces> operands;
  for (auto rank = alignment_.ranks.begin(); const Node* own : alignment_.nodes_on_ranks(node)) {
    const Trace& trace = (*rank)->trace();
    for (std::size_t index = 0; const Id value : trace.inputs(trace.ops[own->op])) {
      if (own->call == nullptr || !(*rank)->holds_numbers(value)) continue;
      operands.resize(std::max(operands.size(), index + 1));
      operands[index++].emplace((*rank)->rank(), (*rank)->piece({value, own->op}));
    }
    ++rank;
  }
  return operands;
}

bool StepReasons::is_equal_among(const Pieces& pieces, const std::vector<int>& classes) const {
  std::map<int, Pieces> by_class;
  for (const auto& [rank, piece] : pieces) by_class[classes.at(rank)].emplace(rank, piece);
  if (by_class.size() == pieces.size()) return true;
  std::vector<Piece> wanted;
  append_pieces(wanted, pieces);
  Values values = context_.values.fresh();
  values.execute(wanted);
  const bool is_equal = std::ranges::all_of(
      by_class, [&values](const auto& each) { return values.same_everywhere(each.second); });
  values.release();
  return is_equal;
}

bool StepReasons::counts_its_own_tokens(Id node) const {
  const Call* call = rank_[node].call;
  Pieces counts;
  if (call == nullptr || rank_.context(node).phase != Phase::kForward) return false;
  if (has_trait(*call, Trait::kCountsTargets) && takes_a_mean(*call)) {
    for (const auto& [pieces, theirs] : alignment_.outputs(node)) counts = pieces;
  } else if (has_trait(*call, Trait::kDivides) && rank_[node].inputs.size() == 2 &&
             rank_[node].outputs.at(0).local->elements() == 1) {
    const std::vector<Pieces> operands = operands_of(node);
    const std::vector<bool> derived = depends_on_parameters(rank_);
    if (operands.size() == 2 &&
        std::ranges::none_of(first_piece(operands[1]).origins,
                             [&derived](Id from) -> bool { return derived[from]; })) {
      counts = operands[1];
    }
  }
  return !counts.empty() && !is_equal_among(counts, std::vector(alignment_.ranks.size(), 0));
}

/// Then the ranks of each batch hold all of its operands, and only the batch can be the cause.
bool StepReasons::mixes_samples(Id node) const {
  const bool is_within_a_batch =
      rank_[node].collective() != nullptr &&
      std::ranges::all_of(rank_.trace().groups[rank_[node].collective()->group].ranks,
                          [this](int rank) { return batches_.of_rank[rank] == 0; });
  return !is_within_a_batch && std::ranges::all_of(operands_of(node), [this](const Pieces& each) {
    return first_piece(each).sharding != nullptr || is_equal_among(each, batches_.of_rank);
  });
}

/// A script that brings the batches together in its forward pass wants the whole batch's result.
bool StepReasons::means_the_whole_batch() const {
  const bool is_a_table = !depends_on_parameters(rank_)[first_.value()];
  return std::ranges::any_of(is_a_table ? nodes_ : trail_.nodes, [&](Id node) {
    const Collective* collective = rank_[node].collective();
    const bool gathers = rank_[node].is(CollectiveKind::kAllGather) && !batches_.are_joined;
    return is_hand_written_collective(rank_, node) &&
           (gathers || (trail_.nodes.contains(node) && routes_all_tokens(*collective)));
  });
}

bool has_common_factor(const StepContext& context, const StepDifference& difference,
                       double factor) {
  const WholeBatchRun& run = context.run;
  std::vector<Numbers> tensors;
  for (const Counterparts& pair : run.parameters.pairs) {
    if (difference.update >= pair.updates() || pair.first().kind != difference.pair->first().kind)
      continue;
    const Aspect& aspect = difference.aspect;
    const Numbers found = pair.of_copy(pair.copies.front(), aspect, context.values, context.values);
    const Numbers expected = total_of({pair.expected(aspect, run.values, run.values)}, 1 / factor);
    tensors.push_back(
        {.kind = Numbers::Kind::kSum, .parts = {found, expected}, .weights = {1, -1}});
    tensors.push_back(expected);
  }
  double error = 0;
  double norm = 0;
  for (bool is_error = true; const Magnitude each : context.values.backend().magnitudes(tensors)) {
    double& total = std::exchange(is_error, !is_error) ? error : norm;
    total = std::hypot(total, each.norm);
  }
  constexpr double kLeast = 1e-3;
  return error <=
         std::max(kLeast, context.values.backend().tolerance(context.values.precision())) * norm;
}

}  // namespace shardlens::validation
