#include <algorithm>
#include <ranges>
#include <string>

#include "server/analysis/skips.h"
#include "server/analysis/variance/dimensions.h"
#include "server/analysis/variance/interpreter.h"
#include "server/trace/nesting.h"

namespace shardlens::variance {
namespace {

/// `local_loss = loss.to_local().item()` says that the user wants this rank's share.
bool names_a_share(const std::string& name) {
  return name.find("local") != std::string::npos || name.find("partial") != std::string::npos;
}

/// Whether each element of the result depends on all of the first operand's along `dim`.
bool works_along(const Step& step, int dim) {
  const std::string_view name = step.known.name;
  const auto rank = static_cast<int>(step.operands[0].type->shape.size());
  if (const Argument* shape = find_argument(step.call, "normalized_shape")) {
    return dim >= rank - std::ssize(shape->items);
  }
  const bool is_statistic = name == "var" || name == "std" || name == "var_mean" ||
                            name == "linalg_vector_norm" || name == "logsumexp";
  const bool keeps_shape =
      name == "_softmax" || name == "_log_softmax" || name == "_safe_softmax" || name == "cumsum";
  // A reduction over the first dimension too is a rank's own loss or metric.
  return reduces_over(step.call, rank, dim) &&
         (keeps_shape || ((is_statistic || step.known.family == Family::kSum) &&
                          !reduces_over(step.call, rank, 0)));
}

}  // namespace

void Interpreter::check_read(Id op) {
  for (const Id value : trace_.inputs(trace_.ops[op])) {
    const State state = store_.read(value);
    const TensorType& type = trace_.type_of(value);
    if (pairing_.made_up_reads.contains(op) && !state.differs()) {
      const bool floating = type.dtype.starts_with('f') || type.dtype.starts_with("bf");
      made_up_floats_ = true;
      made_up_integers_ = made_up_integers_ || (!floating && type.dtype != "b8");
    }
    const auto place = [&] { return trace_.location_of(trace_.ops[op]); };
    if (state.doubt != kNone && (!hand_written(op) || sources_.may_be_divided(place()))) {
      doubts_.note(state.doubt, Doubts::Event::kAveraged);
    }
    if (state.differs() && state.source != State::Source::kArgument && hand_written(op) &&
        skip_decided_by(trace_, trace_.ops[op], sources_)) {
      suspect(Kind::kDecidesAlone, op, value, state);
    }
    if (state.incomplete() && hand_written(op) && !names_a_share(sources_.assigned_name(place()))) {
      attach(value, suspect(Kind::kPendingRead, op, value, state));
    }
  }
}

void Interpreter::check_linearity(const Step& step) {
  const Family family = step.known.family;
  const bool squares = family == Family::kMultiply && step.operands.size() == 2 &&
                       step.operands[0].state.incomplete() && step.operands[1].state.incomplete();
  const bool nonlinear = squares || family == Family::kNonlinear || family == Family::kLoss ||
                         family == Family::kStatistic;
  if (!nonlinear || step.backward || !hand_written(step.op)) {
    return;
  }
  for (const Operand& source : step.operands) {
    if (source.state.incomplete()) {
      const Id doubt = suspect(Kind::kPendingNonlinear, step.op, source.value, source.state);
      // If the sum is completed after all, this was only a look at one term.
      if (step.call.writes.empty()) {
        attach(source.value, doubt);
      }
    }
  }
}

/// A sum over a shard is a term of the whole's, until something that is not linear takes it.
void Interpreter::check_sharded_dimension(const Step& step) {
  if (step.operands.empty() || context_of(step.op).phase != Phase::kForward ||
      !hand_written(step.op)) {
    return;
  }
  const Family family = step.known.family;
  for (const Operand& term : step.operands) {
    const bool divides = family == Family::kDivide && &term != step.operands.data();
    const bool centers = family == Family::kAdd && step.operands[0].state.sharded();
    if (term.state.pending() &&
        (divides || centers || family == Family::kNonlinear || family == Family::kLoss)) {
      if (const auto sum = sums_over_shards_.extract(term.state.summed_at)) {
        suspect(Kind::kShardAsWhole, sum.key(), sum.mapped().value, sum.mapped().state);
      }
    }
  }
  const Operand& shard = step.operands[0];
  const State& state = shard.state;
  const bool may_be_the_batch = state.dim == 0 && state.source != State::Source::kPlacement;
  if (!state.sharded() || (state.guessed() && !state.presumed) || state.outer > 1 ||
      may_be_the_batch || !works_along(step, state.dim)) {
    return;
  }
  if (family == Family::kSum) {
    sums_over_shards_.emplace(step.op, shard);
  } else {
    suspect(Kind::kShardAsWhole, step.op, shard.value, state);
  }
}

/// `op` adds up `summand` over the axis, or has `declared` that it is to be. Returns the doubt
/// about the sum.
Id Interpreter::check_sum(Id op, const Operand& summand, bool declared) {
  const State& state = summand.state;
  const bool of_layer = state.pending() && state.sum >= State::Sum::kLikely;
  if (state.full_term != kNone && (of_layer || (declared && state.differs()))) {
    return suspect(Kind::kFullTermSummed, op, summand.value, state);
  }
  if (state.same() && (state.whole || state.whole_gradient) && !state.fraction && !state.zero &&
      state.doubt == kNone) {
    return suspect(Kind::kSummedAgain, op, summand.value, state);
  }
  return kNone;
}

/// An op on DTensors takes a plain operand to be replicated, and trusts the placements of one that
/// a library built or that was written to through its shard.
void Interpreter::check_operands(Id op) {
  const auto inputs = trace_.inputs(trace_.ops[op]);
  const auto placement_of = [&](Id value) { return axis_.placement(trace_.type_of(value)); };
  if (!hand_written(op) || context_of(op).phase == Phase::kBackward ||
      std::ranges::none_of(inputs, placement_of)) {
    return;
  }
  for (const int position : operators_[trace_.ops[op].call].reads) {
    const Id value = inputs[position];
    const State state = store_.read(value);
    const Placement* placement = placement_of(value);
    const bool claimed = trace_.type_of(value).is_dtensor()
                             ? placement != nullptr &&
                                   placement->kind == Placement::Kind::kReplicate &&
                                   state.varying() && state.guessed() && !state.from_backward
                             : state.differs() && !trace_.type_of(value).shape.empty();
    if (claimed && !state.blank && !state.nominal && state.doubt == kNone) {
      attach(value, suspect(Kind::kReplicaDiffers, op, value, state));
    }
  }
}

/// `op` has wrapped a tensor in `state` as a DTensor.
void Interpreter::check_declaration(Id op, const State& state) {
  const Op& boundary = trace_.ops[op];
  const Id input = trace_.inputs(boundary)[0];
  const Id output = trace_.outputs(boundary)[0];
  const Placement* placement = axis_.placement(trace_.type_of(output));
  if (placement == nullptr || !hand_written(op)) {
    return;
  }
  const bool backward = context_of(op).phase == Phase::kBackward;
  if (placement->kind == Placement::Kind::kPartial) {
    doubts_.note(state.doubt, Doubts::Event::kReduced);
    if (placement->reduce == "sum" && call_of(op).name == "dtensor.from_local") {
      attach(output, check_sum(op, {input, &trace_.type_of(input), state}, /*declared=*/true));
    }
    return;
  }
  if (placement->kind == Placement::Kind::kShard) {
    // Terms may be stacked along a dimension of their own, to be summed as a DTensor.
    const std::vector<std::int64_t>& shape = trace_.type_of(input).shape;
    if (state.incomplete() && !backward && placement->dim < std::ssize(shape) &&
        shape[placement->dim] > 1) {
      attach(output, suspect(Kind::kPendingDeclared, op, input, state));
    }
    return;
  }
  if (state.same() && !backward) {
    State replica = store_.read(output);
    replica.whole = replica.combined = true;
    store_.describe(output, replica);
  }
  if (!state.differs() || state.blank || state.nominal) {
    return;
  }
  if (!backward) {
    const bool sum =
        state.incomplete() || (state.pending() && state.source == State::Source::kPlacement);
    attach(output, suspect(sum ? Kind::kPendingDeclared : Kind::kReplicaDiffers, op, input, state));
    return;
  }
  // Each rank keeps only its own part of a gathered tensor's gradient, and that part may be right.
  const auto gathered = [&] {
    const Id forward = boundary.origin;
    const Id replica = forward == kNone || trace_.ops[forward].input_count == 0
                           ? kNone
                           : trace_.inputs(trace_.ops[forward])[0];
    const Id maker = replica == kNone ? kNone : trace_.values[replica].producer;
    return maker == kNone || call_of(outermost(trace_, maker)).name == "dtensor.redistribute";
  };
  if (!state.own_part || !gathered()) {
    attach(output, suspect(Kind::kGradientDiffers, op, input, state));
  }
}

void Interpreter::note_use_of_parameters(const Step& step) {
  if (context_of(step.op).phase != Phase::kForward || step.operands.size() < 2) return;
  const auto is_weight = [&](const Operand& each) { return store_.holds_parameter(each.value); };
  const auto other = std::ranges::find_if_not(step.operands, is_weight);
  // A slice of the features goes with a shard of the weight, however equal the shards are.
  const bool is_own = other != step.operands.end() && other->state.varying() &&
                      (other->state.source == State::Source::kData ||
                       (other->state.source == State::Source::kSlice && other->state.sharded() &&
                        (other->state.dim + 1 < std::ssize(other->type->shape) ||
                         step.known.family == Family::kEmbedding)));
  for (const Operand& weight : step.operands | std::views::filter(is_weight)) {
    const auto [use, is_first] = used_on_samples_.try_emplace(trace_.values[weight.value].storage);
    if (!is_own) {
      use->second.reset();
    } else if (is_first) {
      use->second = other->state.summed(State::Sum::kReduction, step.op);
    }
  }
}

void Interpreter::check_parameter(const Gradient& gradient) {
  if (!parameters_.contains(gradient.value) || !axis_.innermost() ||
      pairing_.swapped.contains(gradient.value)) {
    return;
  }
  updates_.note_delivery(gradient);
  const TensorType& type = trace_.type_of(gradient.gradient);
  State state = store_.read(gradient.gradient);
  // Whatever came back through messages, it was multiplied with samples that no other rank has.
  if (const auto use = used_on_samples_.find(trace_.values[gradient.value].storage);
      state.unknown() && use != used_on_samples_.end() && use->second) {
    state = *use->second;
  }
  if ((type.is_dtensor() && axis_.declared(type)) || !state.pending() || state.mixed ||
      !store_.read(gradient.value).same() || (state.guessed() && guesses_refuted_) ||
      (state.presumed && !presumption_confirmed_)) {
    return;
  }
  attach(gradient.gradient,
         suspect(Kind::kParameterDiffers, state.summed_at, gradient.value, state));
}

Id Interpreter::suspect(Kind kind, Id op, Id value, const State& state) {
  return doubts_.raise({.kind = kind, .trace = &trace_, .op = op, .value = value, .state = state});
}

void Interpreter::attach(Id value, Id doubt) {
  State state = store_.read(value);
  state.doubt = doubts_.join(state.doubt, doubt);
  store_.describe(value, state);
}

}  // namespace shardlens::variance
