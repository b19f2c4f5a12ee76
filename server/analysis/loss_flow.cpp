#include "server/analysis/loss_flow.h"

#include <algorithm>
#include <set>

#include "server/analysis/variance/operators.h"

namespace shardlens {

bool reaches_a_loss(const Trace& trace, Id first) {
  const auto storage_of = [&](Id value) { return trace.values[value].storage; };
  std::set<Id> reached;
  for (Id id = first; id < std::ssize(trace.ops); ++id) {
    const Op& op = trace.ops[id];
    const Call& call = trace.calls[op.call];
    const auto inputs = trace.inputs(op);
    if (trace.contexts[op.context].phase == Phase::kBackward) {
      break;
    }
    const auto is_reached = [&](Id value) { return reached.contains(storage_of(value)); };
    if (id != first &&
        (call.kind == Call::Kind::kFactory || std::ranges::none_of(inputs, is_reached))) {
      continue;
    }
    for (const int position : call.writes) {
      reached.insert(storage_of(inputs[position]));
    }
    for (const Id output : trace.outputs(op)) {
      reached.insert(storage_of(output));
    }
  }
  return std::ranges::any_of(trace.roles, [&](const Role& role) {
    return role.kind == Role::Kind::kLoss && reached.contains(storage_of(role.value));
  });
}

std::vector<ScaledLoss> scaled_losses(const Trace& trace) {
  std::vector<ScaledLoss> losses;
  for (const Role& role : trace.roles) {
    if (role.kind != Role::Kind::kLoss || trace.type_of(role.value).elements() != 1) continue;
    ScaledLoss loss;
    Id storage = trace.values[role.value].storage;
    const auto is_it = [&](Id value) { return trace.values[value].storage == storage; };
    for (Id id = role.before - 1; id >= 0 && loss.op == kNone; --id) {
      const Op& op = trace.ops[id];
      if (op.parent != kNone || std::ranges::none_of(trace.outputs(op), is_it)) continue;
      const Call& call = trace.calls[op.call];
      const variance::Operator known = variance::classify(call);
      if (call.kind == Call::Kind::kView) continue;
      if (op.input_count == 1 && (known.factor || known.family == variance::Family::kCopy)) {
        loss.factor *= known.factor.value_or(1);
        storage = trace.values[trace.inputs(op)[0]].storage;
      } else {
        loss.op = id;
      }
    }
    if (loss.op != kNone && trace.contexts[trace.ops[loss.op].context].phase != Phase::kSetup)
      losses.push_back(loss);
  }
  return losses;
}

bool takes_a_mean(const Call& call) {
  constexpr int kMean = 1;
  const variance::Operator known = variance::classify(call);
  const Argument* reduction = variance::find_argument(call, "reduction");
  return known.name == "mean" || (known.family == variance::Family::kLoss &&
                                  (reduction == nullptr || reduction->integer == kMean));
}

}  // namespace shardlens
