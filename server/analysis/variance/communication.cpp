#include <algorithm>

#include "server/analysis/variance/interpreter.h"
#include "server/trace/notation.h"

namespace shardlens::variance {
namespace {

using Relation = Axis::Relation;

/// Whether all members of the group end up with the same result.
bool equalizes(CollectiveKind kind) {
  return kind == CollectiveKind::kAllReduce || kind == CollectiveKind::kAllGather ||
         kind == CollectiveKind::kBroadcast;
}

/// Whether what this rank receives was computed from what it sent, or from its like.
bool returns_its_like(const Collective& collective, int rank) {
  switch (collective.kind) {
    case CollectiveKind::kAllReduce:
    case CollectiveKind::kAllGather:
    case CollectiveKind::kReduceScatter:
      return true;
    case CollectiveKind::kBroadcast:
    case CollectiveKind::kScatter:
      return collective.peer == rank;
    default:
      return false;
  }
}

}  // namespace

void Interpreter::communicate(Id op) {
  const Collective& collective = *call_of(op).collective;
  const Relation relation = axis_.relation(collective.group);
  std::vector<Operand> sent;
  for (const int position : collective.sends) {
    sent.push_back(operand(op, position));
  }
  if (relation != Relation::kCrosses && trace_.ops[op].parent == kNone && !is_discarded(op)) {
    for (const Operand& tensor : sent) {
      doubts_.note(tensor.state.doubt,
                   collective.reduce.empty() ? Doubts::Event::kSent : Doubts::Event::kReduced);
      if (collective.reduce == "avg" || collective.reduce == "premul_sum") {
        doubts_.note(tensor.state.doubt, Doubts::Event::kAveraged);
      }
      // A tensor that was made of Python numbers, or a pickled object.
      if (tensor.type->dtype == "u8" ||
          (!tensor.state.weighty && tensor.state.guessed() && tensor.type->shape.size() <= 1)) {
        doubts_.note_exchange_through_python();
      }
    }
  }

  const std::vector<Id> targets =
      collective.kind == CollectiveKind::kSend ? std::vector<Id>() : targets_of(op);
  for (std::size_t index = 0; index < targets.size(); ++index) {
    Operand source{.type = &trace_.type_of(targets[index])};
    if (sent.size() == targets.size() || sent.size() == 1) {
      source = sent[index % sent.size()];
    } else if (!sent.empty()) {
      // The pieces of one tensor: what holds for all of them holds for the result.
      source = sent.front();
      for (const Operand& piece : sent) {
        const Id doubt = doubts_.join(source.state.doubt, piece.state.doubt);
        source.state = piece.state.kind == source.state.kind ? source.state : State{};
        source.state.doubt = doubt;
      }
    }
    if (collective.kind == CollectiveKind::kBroadcast && relation != Relation::kCrosses) {
      doubts_.note(source.state.doubt, Doubts::Event::kOverwritten);
    }
    store_.write(targets[index], received(op, source, targets[index]));
  }
}

/// A functional collective changes nothing in place, so as a statement of its own it mends nothing.
bool Interpreter::is_discarded(Id op) const {
  const Call& call = call_of(op);
  if (!call.writes.empty() || !hand_written(op) || call.collective->reduce.empty()) {
    return false;
  }
  const Location place = trace_.location_of(trace_.ops[op]);
  const auto site = sources_.call(place);
  return site && site->name == spell(call.collective->kind) &&
         sources_.node(place).parent().kind() == "expression_statement";
}

State Interpreter::received(Id op, const Operand& sent, Id target) {
  const Collective& collective = *call_of(op).collective;
  const Relation relation = axis_.relation(collective.group);
  const TensorType& type = trace_.type_of(target);
  if (relation == Relation::kCrosses) {
    if (!returns_its_like(collective, trace_.rank) ||
        pairing_.ops[op] == Pairing::Match::kUnmatched) {
      return sent.state.forgotten();
    }
    State state = sent.state;
    state.blank = false;
    return state.sharded() && sent.type->shape.size() != type.shape.size() ? state.along(kNoDim)
                                                                           : state;
  }
  const bool reaches_all = relation == Relation::kEqual || relation == Relation::kEncloses;
  State result;
  result.from_peer =
      collective.kind == CollectiveKind::kRecv && pairing_.ops[op] != Pairing::Match::kUnmatched;
  if (equalizes(collective.kind) && (reaches_all || sent.state.same())) {
    result = same_state();
    result.weighty = sent.state.weighty || sent.state.computed || !sent.state.guessed();
    result.combined = sent.state.combined;
    // What `distribute_tensor` broadcasts is declared to be the value.
    result.whole = trace_.ops[op].parent != kNone && relation == Relation::kEqual;
  } else if (reaches_all && (collective.kind == CollectiveKind::kReduceScatter ||
                             collective.kind == CollectiveKind::kScatter)) {
    result =
        varying_state(State::Source::kScatter,
                      relation == Relation::kEqual && !type.shape.empty() ? 0 : kNoDim, op, target);
    result.combined = sent.state.combined;
    result.computed = sent.state.computed;
    result.from_backward = context_of(op).phase == Phase::kBackward;
  }
  return relation == Relation::kEqual && !collective.reduce.empty() ? reduced(op, sent, result)
                                                                    : result;
}

/// `result` with what a reduction over the axis adds to it.
State Interpreter::reduced(Id op, const Operand& sent, State result) {
  const State& state = sent.state;
  const bool backward = context_of(op).phase == Phase::kBackward;
  if (hand_written(op) && call_of(op).collective->reduce == "sum") {
    result.doubt = check_sum(op, sent, /*declared=*/false);
  }
  if (hand_written(op) && context_of(op).phase == Phase::kForward && state.computed &&
      sent.type->shape.size() > 1) {
    guesses_refuted_ = guesses_refuted_ || (state.varying() && state.guessed());
    presumption_confirmed_ = presumption_confirmed_ || (state.pending() && state.presumed);
  }
  if (result.same() && (state.differs() || state.whole)) {
    result.whole = !backward;
    result.whole_gradient = backward && state.pending() && !state.guessed();
    result.summed_at = op;
  }
  result.combined =
      result.combined ||
      (!backward && (state.incomplete() || (state.pending() && trace_.ops[op].parent != kNone)));
  return result;
}

/// FSDP gathers many parameters in one buffer. On other axes, each comes out as it went in.
bool Interpreter::carry_gathered_parameters(Id op) {
  const Call& call = call_of(op);
  const bool packs = call.name.starts_with("fsdp.all_gather_copy_in");
  if (!packs && !call.name.starts_with("fsdp.split_with_sizes_copy")) {
    return false;
  }
  const auto inputs = trace_.inputs(trace_.ops[op]);
  if (call.writes.empty()) {
    return false;
  }
  if (packs) {
    const Id buffer = inputs[call.writes[0]];
    std::vector<State>& states = packed_[trace_.values[buffer].storage];
    states.clear();
    for (int position = 0; position < call.writes[0]; ++position) {
      states.push_back(store_.read(inputs[position]));
    }
    store_.write(buffer, {});
    return true;
  }
  const auto packed = packed_.extract(trace_.values[inputs[0]].storage);
  const bool known = !packed.empty() && packed.mapped().size() == call.writes.size();
  const bool gathered_here = store_.read(inputs[0]).same();
  for (std::size_t index = 0; index < call.writes.size(); ++index) {
    const bool same = gathered_here || (known && packed.mapped()[index].same());
    store_.write(inputs[call.writes[index]], same ? same_state() : State{});
  }
  return true;
}

}  // namespace shardlens::variance
