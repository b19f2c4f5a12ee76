#include <algorithm>
#include <string>

#include "server/analysis/variance/interpreter.h"
#include "server/trace/nesting.h"

namespace shardlens::variance {
namespace {

/// `local_loss = loss.to_local().item()` says that the user wants this rank's share.
bool names_a_share(const std::string& name) {
  return name.find("local") != std::string::npos || name.find("partial") != std::string::npos;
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

void Interpreter::check_parameter(const Gradient& gradient) {
  if (!parameters_.contains(gradient.value) || !axis_.innermost()) {
    return;
  }
  updates_.note_delivery(gradient);
  const TensorType& type = trace_.type_of(gradient.gradient);
  const State state = store_.read(gradient.gradient);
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
