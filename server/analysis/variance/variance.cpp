#include "server/analysis/variance/variance.h"

#include <algorithm>
#include <cstddef>
#include <set>
#include <utility>

#include "server/analysis/variance/interpreter.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

using variance::Axis;
using variance::Interpreter;

/// The tensor that an exception is about was made or named just before it.
constexpr std::size_t kRecentValues = 64;

/// `item()` of a Partial DTensor needs neither a history nor a second rank.
void find_partial_reads(const Trace& trace, Variance& variance) {
  for (Id id = 0; id < std::ssize(trace.ops); ++id) {
    const Op& op = trace.ops[id];
    if (!op.compound || op.failed || op.parent != kNone || op.input_count != 1 ||
        trace.calls[op.call].kind != Call::Kind::kRead ||
        std::any_of(trace.ops.begin() + id, trace.ops.begin() + op.end, [&](const Op& inner) {
          return trace.calls[inner.call].collective.has_value();
        })) {
      continue;
    }
    const Id value = trace.inputs(op)[0];
    const TensorType& type = trace.type_of(value);
    for (std::size_t axis = 0; axis < type.placements.size(); ++axis) {
      const Mesh& mesh = trace.meshes[type.mesh];
      if (type.placements[axis].kind == Placement::Kind::kPartial && mesh.shape[axis] > 1) {
        variance.contradictions.push_back({.kind = Contradiction::Kind::kPendingRead,
                                           .trace = &trace,
                                           .axis = mesh.names[axis],
                                           .op = id,
                                           .value = value,
                                           .state = {.summed_at = trace.values[value].producer}});
        break;
      }
    }
  }
}

/// The first rank, and each later one that runs code which no earlier one runs, as the stages of a
/// pipeline do, or that is the first to raise.
std::vector<const Trace*> choose_subjects(const std::vector<const Trace*>& ranks) {
  std::vector<const Trace*> subjects;
  std::set<Location> covered;
  bool raised = false;
  for (const Trace* trace : ranks) {
    const std::size_t known = covered.size();
    for (const Context& context : trace->contexts) {
      if (context.phase == Phase::kForward || context.phase == Phase::kBackward) {
        covered.insert(trace->location_of_frame(context.frame));
      }
    }
    const bool first_to_raise =
        trace->ending == Trace::Ending::kRaised && !std::exchange(raised, true);
    if (subjects.empty() || covered.size() > known || first_to_raise) {
      subjects.push_back(trace);
    }
  }
  return subjects;
}

void collect_last_shards(const Trace& trace, const Axis& axis, const Interpreter& interpreter,
                         Variance& variance) {
  std::vector<Id> recent;
  for (auto op = trace.ops.rbegin(); op != trace.ops.rend() && recent.size() < kRecentValues;
       ++op) {
    for (const auto values : {trace.outputs(*op), trace.inputs(*op)}) {
      recent.insert(recent.end(), values.begin(), values.end());
    }
  }
  for (const Id value : recent) {
    const variance::State state = interpreter.state_of(value);
    if (!trace.type_of(value).is_dtensor() && state.sharded() && !state.guessed()) {
      variance.last_shards.push_back({&trace, axis.group(), value, state.dim, state.cause});
    }
  }
}

void analyze_rank(const Trace& trace, const std::vector<const Trace*>& ranks,
                  const Sources& sources, Variance& variance) {
  std::vector<variance::Operator> operators;
  const bool raised = trace.ending == Trace::Ending::kRaised;
  for (const Axis& axis : variance::axes_of(trace)) {
    std::vector<const Trace*> peers;
    for (const Trace* other : ranks) {
      if (other != &trace && other->ending != Trace::Ending::kNotYet &&
          std::ranges::count(axis.group().ranks, other->rank) > 0) {
        peers.push_back(other);
      }
    }
    if (peers.empty() && !raised) {
      continue;
    }
    while (operators.size() < trace.calls.size()) {
      operators.push_back(variance::classify(trace.calls[operators.size()]));
    }
    const variance::Pairing pairing = variance::pair_ranks(trace, peers);
    Interpreter interpreter(trace, operators, axis, pairing, sources);
    for (Contradiction& contradiction : interpreter.run()) {
      if (!peers.empty()) {
        contradiction.axis = spell_group(axis.group());
        variance.contradictions.push_back(std::move(contradiction));
      }
    }
    if (trace.rank == 0 && !peers.empty() && axis.innermost()) {
      variance.of_first_rank.push_back({spell_group(axis.group()), interpreter.take_variations()});
    }
    if (raised) {
      collect_last_shards(trace, axis, interpreter, variance);
    }
  }
}

}  // namespace

Variance analyze_variance(const std::vector<const Trace*>& ranks, const Sources& sources) {
  Variance variance;
  for (const Trace* trace : choose_subjects(ranks)) {
    find_partial_reads(*trace, variance);
    if (trace->ending != Trace::Ending::kNotYet) {
      analyze_rank(*trace, ranks, sources, variance);
    }
  }
  return variance;
}

}  // namespace shardlens
