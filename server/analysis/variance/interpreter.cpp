#include "server/analysis/variance/interpreter.h"

#include <algorithm>

namespace shardlens::variance {
namespace {

/// Local SGD lets replicas drift on purpose, and averages them in a step that the run did not
/// reach.
bool may_average_parameters_later(const Trace& trace, const Sources& sources) {
  return std::ranges::any_of(trace.facts, [&](const Fact& fact) {
    const Location block = trace.location_of_frame(fact.frame);
    const syntax::Document* document =
        fact.kind == "unreached" ? sources.document(block.file) : nullptr;
    const std::string_view code = document == nullptr ? "" : document->slice(block.range);
    const auto has = [&](std::string_view word) { return code.find(word) != std::string::npos; };
    return has("param") && (has("reduce") || has("averag"));
  });
}

/// The DTensor whose shard `to_local` returns. The backward of `from_local` redistributes first.
Id unwrapped_by(const Trace& trace, Id to_local) {
  Id dtensor = trace.inputs(trace.ops[to_local])[0];
  for (Id inner = to_local + 1; inner < trace.ops[to_local].end; ++inner) {
    const Op& op = trace.ops[inner];
    if (op.compound && op.output_count == 1 && trace.type_of(trace.outputs(op)[0]).is_dtensor()) {
      dtensor = trace.outputs(op)[0];
    }
  }
  return dtensor;
}

/// Leaves out what is only a guess, which is good enough to stay silent on but not to show.
Variation variation_of(const State& state) {
  if (state.blank) {
    return {};
  }
  if (state.pending() && !state.incomplete()) {
    return {.kind = State::Kind::kVarying};
  }
  const bool has_dim = state.sharded() && !state.guessed() && !state.presumed;
  return {.kind = state.kind, .dim = has_dim ? state.dim : std::int8_t{kNoDim}};
}

}  // namespace

Interpreter::Interpreter(const Trace& trace, std::span<const Operator> operators, const Axis& axis,
                         const Pairing& pairing, const Sources& sources)
    : trace_(trace),
      operators_(operators),
      axis_(axis),
      pairing_(pairing),
      sources_(sources),
      store_(trace, pairing.displaced, doubts_),
      updates_(trace, axis, store_) {
  for (std::size_t index = 0; index < trace.digests.size(); ++index) {
    if (const Digest& digest = trace.digests[index]; digest.of_random_state) {
      draws_[digest.before - 1] = pairing.digests[index];
    }
  }
  for (const Role& role : trace.roles) {
    if (role.kind == Role::Kind::kParameter) {
      parameters_.insert(role.value);
    }
  }
}

std::vector<Contradiction> Interpreter::run() {
  for (Id op = 0; op < std::ssize(trace_.ops); ++op) {
    catch_up(op);
    const Call& call = call_of(op);
    if (trace_.ops[op].compound) {
      enter(op);
    } else if (trace_.ops[op].failed) {
      continue;
    } else if (call.collective) {
      communicate(op);
    } else if (call.kind == Call::Kind::kRead) {
      check_read(op);
    } else if (!carry_gathered_parameters(op)) {
      compute(op);
    }
    if (!trace_.ops[op].compound) {
      updates_.note_op(op);
    }
  }
  catch_up(static_cast<Id>(trace_.ops.size()));
  if (axis_.innermost()) {
    std::ranges::for_each(updates_.contradictions(),
                          [&](const Contradiction& each) { doubts_.raise(each); });
  }
  std::vector<Contradiction> found =
      doubts_.remaining({.ended = trace_.ending == Trace::Ending::kFinished,
                         .whole_loops = !trace_.has_fact("loop_left"),
                         .may_average_parameters = may_average_parameters_later(trace_, sources_)});
  std::erase_if(found, [this](const Contradiction& each) {
    return each.kind == Kind::kShardAsWhole && each.state.presumed && !presumption_confirmed_;
  });
  return found;
}

/// Applies all that was recorded between the previous op and `op`.
void Interpreter::catch_up(Id op) {
  for (; !open_.empty() && trace_.ops[open_.back()].end <= op; open_.pop_back()) {
    leave(open_.back());
  }
  const auto& disturbed = pairing_.disturbed;
  for (; next_disturbance_ < disturbed.size() && disturbed[next_disturbance_].first <= op;
       ++next_disturbance_) {
    store_.forget(disturbed[next_disturbance_].second);
  }
  for (; next_digest_ < trace_.digests.size() && trace_.digests[next_digest_].before <= op;
       ++next_digest_) {
    apply_digest(trace_.digests[next_digest_], pairing_.digests[next_digest_]);
  }
  for (; next_gradient_ < trace_.gradients.size() && trace_.gradients[next_gradient_].before <= op;
       ++next_gradient_) {
    check_parameter(trace_.gradients[next_gradient_]);
  }
  updates_.catch_up(op);
  while (variations_.size() < trace_.sightings.size() &&
         trace_.sightings[variations_.size()].before <= op) {
    const Sighting& sighting = trace_.sightings[variations_.size()];
    const bool is_value = sighting.subject == Sighting::Subject::kValue;
    variations_.push_back(is_value ? variation_of(store_.read(sighting.id)) : Variation{});
  }
}

void Interpreter::apply_digest(const Digest& digest, Pairing::Verdict verdict) {
  const State known = store_.read(digest.value);
  if (digest.of_random_state || known.blank) {
    return;
  }
  State state = known;
  // Shards may hold equal numbers, and so may the terms of a sum.
  const bool declared = known.pending() || known.source == State::Source::kPlacement;
  if (verdict == Pairing::Verdict::kEqual && (known.unknown() || (known.differs() && !declared))) {
    state = same_state();
  } else if (verdict == Pairing::Verdict::kDifferent && !known.differs()) {
    const bool scalar = trace_.type_of(digest.value).shape.empty();
    state = made_up_integers_ || made_up_floats_
                ? State{}
                : varying_state(State::Source::kData, scalar ? kNoDim : 0,
                                trace_.values[digest.value].producer, digest.value);
  }
  state.doubt = known.doubt;
  store_.describe(digest.value, state);
}

void Interpreter::enter(Id op) {
  open_.push_back(op);
  check_operands(op);
  for (const Id input : trace_.inputs(trace_.ops[op])) {
    adopt_placement(input, op);
  }
}

void Interpreter::leave(Id op) {
  const Op& left = trace_.ops[op];
  if (left.failed) {
    return;
  }
  const Call& call = call_of(op);
  const auto inputs = trace_.inputs(left);
  const auto outputs = trace_.outputs(left);
  const bool single =
      call.kind == Call::Kind::kBoundary && inputs.size() == 1 && outputs.size() == 1;
  const State before = single ? store_.read(outputs[0]) : State{};
  for (const int position : call.writes) {
    adopt_placement(inputs[position], op);
  }
  for (const Id output : outputs) {
    adopt_placement(output, op);
  }
  if (!single) {
    return;
  }
  if (call.name == "dtensor.from_local" || call.name == "dtensor.distribute") {
    check_declaration(op, before);
  } else if (call.name == "dtensor.to_local") {
    const Id dtensor = unwrapped_by(trace_, op);
    State state = store_.read(dtensor);
    const Placement* placement = axis_.placement(trace_.type_of(dtensor));
    if (placement != nullptr && state.differs()) {
      state.cause = state.summed_at = op;
      state.witness = outputs[0];
      state.from_backward = context_of(op).phase == Phase::kBackward;
      const bool adds = placement->reduce == "sum" || placement->reduce == "avg";
      state.sum = adds ? State::Sum::kDeclared : State::Sum::kReduction;
    }
    store_.describe(outputs[0], state);
  }
}

/// On its own mesh's axes a DTensor is what its placements say. On others it keeps its history.
void Interpreter::adopt_placement(Id dtensor, Id op) {
  const TensorType& type = trace_.type_of(dtensor);
  auto declared = type.is_dtensor() ? axis_.declared(type) : std::nullopt;
  if (!declared) {
    return;
  }
  const State known = store_.read(dtensor);
  if (declared->same() && known.same()) {
    declared = known;
  } else if (declared->differs()) {
    declared->cause = declared->summed_at = op;
    declared->witness = dtensor;
    declared->blank = known.blank;
  }
  declared->source = State::Source::kPlacement;
  declared->weighty = true;
  declared->combined = known.combined;
  declared->computed = known.computed;
  declared->doubt = known.doubt;
  store_.describe(dtensor, *declared);
}

const Context& Interpreter::context_of(Id op) const {
  return trace_.contexts[trace_.ops[op].context];
}

const Call& Interpreter::call_of(Id op) const { return trace_.calls[trace_.ops[op].call]; }

bool Interpreter::hand_written(Id op) const {
  return trace_.ops[op].parent == kNone && context_of(op).agent.empty();
}

}  // namespace shardlens::variance
