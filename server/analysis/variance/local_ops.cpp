#include <algorithm>
#include <cmath>

#include "server/analysis/variance/interpreter.h"

namespace shardlens::variance {
namespace {

using Match = Pairing::Match;
using Source = State::Source;

bool is_floating(const TensorType& type) {
  return type.dtype.starts_with('f') || type.dtype.starts_with("bf");
}

/// What differs in no known way is taken to be different samples, along the first dimension.
int guess_dim(const TensorType& type) { return type.shape.empty() ? kNoDim : 0; }

State made_by_factory(const Operator& known) {
  const auto named = [&](std::string_view word) {
    return known.name.find(word) != std::string_view::npos;
  };
  State state = same_state();
  state.blank = named("empty");
  state.zero = state.blank || named("zero");
  return state;
}

/// A term may be rounded, and then clamped, on its way into a sum.
bool quantizes(const Operator& known, const State& operand) {
  return known.name == "round" || known.name == "floor" ||
         (known.name == "clamp" && !operand.incomplete());
}

/// Whether it may undo a sum over the ranks. A metric is often divided by more than their number.
bool may_average(const Step& step, const TensorType& output) {
  if (step.known.family == Family::kDivide && step.operands.size() > 1) {
    return !step.backward;
  }
  return step.averages() ||
         (step.known.factor && output.elements() <= 1 && std::abs(*step.known.factor) < 1);
}

/// Ranks may put their own and their peers' tensors together into one that is the same on all, so
/// what arrives is unknown. But its product with the rank's own shard differs as that shard does.
void multiply_by_peers(std::vector<Operand>& factors) {
  if (std::ranges::none_of(factors, [](const Operand& each) { return each.state.sharded(); })) {
    return;
  }
  for (Operand& factor : factors) {
    if (factor.state.from_peer) {
      factor.state = {.kind = State::Kind::kSame, .weighty = true, .doubt = factor.state.doubt};
    }
  }
}

}  // namespace

void Interpreter::compute(Id op) {
  const Call& call = call_of(op);
  const Operator& known = operators_[trace_.ops[op].call];
  const bool aliases = call.kind == Call::Kind::kView || call.kind == Call::Kind::kWait;
  const std::vector<Id> targets = targets_of(op);
  std::vector<State> results;
  std::vector<Operand> operands;
  for (std::size_t index = 0; index < targets.size(); ++index) {
    if (index == 0 || known.elementwise_lists) {
      operands.clear();
      for (const int position : reads_of(op, index, targets.size())) {
        operands.push_back(operand(op, position));
      }
    }
    if (known.family == Family::kProduct) {
      multiply_by_peers(operands);
    }
    const Step step{op,          call, known, operands, context_of(op).phase == Phase::kBackward,
                    axis_.size()};
    if (index == 0) {
      check_linearity(step);
      check_sharded_dimension(step);
      note_use_of_parameters(step);
    }
    results.push_back(evaluate(step, targets[index], static_cast<int>(index)));
    results.back().from_peer = (aliases || known.family == Family::kCopy) && !operands.empty() &&
                               operands[0].state.from_peer && results.back().unknown();
    results.back().doubt = carry_doubts(step, targets[index]);
  }
  for (std::size_t index = 0; index < targets.size() && !aliases; ++index) {
    if (!call.writes.empty() && results[index].doubt == kNone) {
      doubts_.note(store_.read(targets[index]).doubt, Doubts::Event::kOverwritten);
    }
    store_.write(targets[index], results[index]);
  }
  // Several targets may share one storage, where each write outdates the others.
  for (std::size_t index = 0; index < targets.size() && (aliases || targets.size() > 1); ++index) {
    store_.describe(targets[index], results[index]);
  }
}

Operand Interpreter::operand(Id op, int position) const {
  const Id value = trace_.inputs(trace_.ops[op])[position];
  Operand found{value, &trace_.type_of(value), store_.read(value)};
  const auto other = pairing_.operands.find(trace_.ops[op].first_input + position);
  if (other == pairing_.operands.end()) {
    return found;
  }
  using Substitute = Pairing::Substitute::Kind;
  const State known = found.state;
  const Id cause = trace_.values[value].producer;
  if (other->second.kind == Substitute::kUnrelated || !known.same() || made_up_integers_) {
    found.state = {};
  } else if (other->second.kind == Substitute::kOtherPiece) {
    found.state = varying_state(Source::kSlice, other->second.dim, cause, value);
  } else {
    found.state = varying_state(Source::kData, guess_dim(*found.type), cause, value);
  }
  found.state.blank = known.blank;
  found.state.combined = known.combined;
  found.state.doubt = known.doubt;
  return found;
}

std::vector<Id> Interpreter::targets_of(Id op) const {
  const Call& call = call_of(op);
  const auto inputs = trace_.inputs(trace_.ops[op]);
  const auto outputs = trace_.outputs(trace_.ops[op]);
  std::vector<Id> targets;
  for (const int position : call.writes) {
    targets.push_back(inputs[position]);
  }
  if (targets.empty()) {
    targets.assign(outputs.begin(), outputs.end());
  }
  return targets;
}

/// The inputs that one target is computed from: of a list of tensors, only its own item.
std::vector<int> Interpreter::reads_of(Id op, std::size_t target, std::size_t targets) const {
  const Operator& known = operators_[trace_.ops[op].call];
  if (!known.elementwise_lists) {
    return known.reads;
  }
  const std::vector<Argument>& arguments = call_of(op).arguments;
  std::vector<int> reads;
  const bool overwrites = known.family == Family::kAssign || known.name == "zero";
  for (std::size_t index = overwrites ? 1 : 0; index < arguments.size(); ++index) {
    const std::vector<Argument>& items = arguments[index].items;
    const Argument& argument =
        items.empty() || items.size() > targets ? arguments[index] : items[target % items.size()];
    if (argument.kind == Argument::Kind::kTensor) {
      reads.push_back(static_cast<int>(argument.integer));
    }
  }
  return reads;
}

State Interpreter::evaluate(const Step& step, Id target, int index) {
  const Match match = pairing_.ops[step.op];
  if (match == Match::kUnmatched) {
    return {};
  }
  State state = step.call.kind == Call::Kind::kFactory
                    ? made_by_factory(step.known)
                    : transfer(step, trace_.type_of(target), index);
  if (step.known.draws) {
    state = with_draw(step, state, target);
  }
  if (match != Match::kEqual) {
    state = with_other_arguments(step, state, target);
  }
  return as_gradient(step, state, target);
}

State Interpreter::with_other_arguments(const Step& step, const State& state, Id target) const {
  if (state.pending()) {
    return state.along(kNoDim);
  }
  const TensorType& type = trace_.type_of(target);
  const Family family = step.known.family;
  const bool only_sizes = (step.call.kind == Call::Kind::kFactory &&
                           (state.zero || step.known.name.ends_with("ones"))) ||
                          family == Family::kExpand;
  if (!state.same() || only_sizes) {
    return state;
  }
  if (made_up_integers_ || (made_up_floats_ && pairing_.ops[step.op] == Match::kOtherFloat)) {
    return {};
  }
  State differing = varying_state(Source::kArgument, kNoDim, step.op, target);
  if (family == Family::kSlice && step.known.name != "as_strided") {
    const auto rank = static_cast<int>(type.shape.size());
    differing =
        varying_state(Source::kSlice, dim_argument(step.call, "dim", rank), step.op, target);
  } else if (family == Family::kSelect) {
    differing = varying_state(Source::kData, guess_dim(type), step.op, target);
  } else if (family == Family::kUnslice) {
    differing.own_part = true;
  } else if (is_floating(type) && type.shape.size() > 1) {
    differing = differing.along(0);
  }
  differing.from_backward = step.backward;
  differing.blank = state.blank;
  differing.combined = state.combined;
  return differing;
}

State Interpreter::with_draw(const Step& step, const State& state, Id target) const {
  if (!state.same()) {
    return state;
  }
  const auto draw = draws_.find(step.op);
  const auto verdict = draw == draws_.end() ? Pairing::Verdict::kUnknown : draw->second;
  if (verdict == Pairing::Verdict::kEqual) {
    State drawn = state;
    drawn.weighty = true;
    return drawn;
  }
  // On a GPU, DTensor draws from a generator of its own.
  if (verdict == Pairing::Verdict::kUnknown || made_up_integers_ ||
      trace_.ops[step.op].parent != kNone) {
    return {};
  }
  return varying_state(Source::kRandom, guess_dim(trace_.type_of(target)), step.op, target);
}

/// What the forward pass tells about a gradient, beyond its own operands.
State Interpreter::as_gradient(const Step& step, State state, Id target) const {
  const Op& op = trace_.ops[step.op];
  const auto inputs = trace_.inputs(op);
  if (step.known.name == "ones_like" && !inputs.empty()) {
    const State loss = store_.read(inputs[0]);
    state.whole_gradient =
        state.same() && loss.same() && loss.combined && trace_.type_of(target).elements() == 1;
    return state;
  }
  if (!step.backward || op.origin == kNone || trace_.ops[op.origin].input_count == 0) {
    return state;
  }
  const Id summed = trace_.inputs(trace_.ops[op.origin])[0];
  if (step.known.family == Family::kExpand && state.same() &&
      trace_.type_of(summed).shape == trace_.type_of(target).shape) {
    if (State shard = store_.read(summed); shard.sharded()) {
      shard.nominal = true;
      return shard;
    }
  }
  // The backward of `chunk(n)[rank]` joins one gradient with zeros, in an order of its own.
  const auto is_zero = [&](Id input) { return store_.read(input).zero; };
  if (step.known.family == Family::kConcat && state.unknown() && inputs.size() > 1 &&
      std::ranges::count_if(inputs, is_zero) == std::ssize(inputs) - 1) {
    const auto piece = std::ranges::find_if_not(inputs, is_zero);
    const auto position = static_cast<std::uint32_t>(piece - inputs.begin());
    if (!store_.read(*piece).unknown() && pairing_.operands.contains(op.first_input + position)) {
      state = varying_state(Source::kSlice, kNoDim, op.origin, kNone);
      state.own_part = true;
    }
  }
  return state;
}

/// Notes what happens to suspect operands, and returns the doubt that the target inherits.
Id Interpreter::carry_doubts(const Step& step, Id target) {
  const Phase phase = context_of(step.op).phase;
  const TensorType& type = trace_.type_of(target);
  const Family family = step.known.family;
  Id doubt = kNone;
  for (const Operand& source : step.operands) {
    const Id inherited = source.state.doubt;
    if (inherited == kNone) {
      continue;
    }
    if (!step.call.writes.empty() && store_.holds_parameter(target)) {
      doubts_.note(inherited, Doubts::Event::kStepped);
    }
    if (step.call.kind != Call::Kind::kView && family != Family::kCopy) {
      doubts_.note(inherited, Doubts::Event::kUsed);
    }
    if (may_average(step, type)) {
      doubts_.note(inherited, Doubts::Event::kAveraged);
    }
    // To sum a gradient's norm over the ranks does not mend the gradient.
    const bool summary = type.elements() == 1 && source.type->elements() > 1;
    if (is_rearrangement(family) || quantizes(step.known, source.state) ||
        (!summary && (step.backward || phase == Phase::kOptimizer))) {
      doubt = doubts_.join(doubt, inherited);
    }
  }
  return doubt;
}

}  // namespace shardlens::variance
