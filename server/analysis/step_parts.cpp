#include "server/analysis/step_parts.h"

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <span>

namespace shardlens {
namespace {

/// A set of storages, which is asked about values.
class StorageSet {
 public:
  explicit StorageSet(const Trace& trace) : trace_(trace), held_(trace.storages.size()) {}

  [[nodiscard]] bool has(Id value) const {
    const Id storage = trace_.values[value].storage;
    return storage != kNone && held_[storage];
  }
  [[nodiscard]] bool has_any(std::span<const Id> values) const {
    return std::ranges::any_of(values, [&](Id value) { return has(value); });
  }
  void add(Id value) {
    if (const Id storage = trace_.values[value].storage; storage != kNone) held_[storage] = true;
  }
  void add_all(std::span<const Id> values) {
    for (const Id value : values) add(value);
  }
  void add_roles(Role::Kind kind) {
    for (const Role& role : trace_.roles) {
      if (role.kind == kind) add(role.value);
    }
  }
  void clear() { held_.assign(held_.size(), false); }

 private:
  const Trace& trace_;
  std::vector<bool> held_;
};

std::optional<CollectiveKind> collective_kind(const Trace& trace, const Op& op) {
  const auto& collective = trace.calls[op.call].collective;
  return collective ? std::optional(collective->kind) : std::nullopt;
}

/// Calls `visit` with its results, and with the operands that it changes.
void for_each_written(const Trace& trace, const Op& op, const auto& visit) {
  for (const Id value : trace.outputs(op)) visit(value);
  for (const int position : trace.calls[op.call].writes) {
    if (std::cmp_less(position, op.input_count)) visit(trace.inputs(op)[position]);
  }
}

bool writes_any(const Trace& trace, const Op& op, const StorageSet& storages) {
  bool found = false;
  for_each_written(trace, op, [&](Id value) { found = found || storages.has(value); });
  return found;
}

/// What reaches a backward pass, an optimizer or another stage.
StorageSet find_used(const Trace& trace) {
  StorageSet used(trace);
  used.add_roles(Role::Kind::kLoss);
  for (auto op = trace.ops.rbegin(); op != trace.ops.rend(); ++op) {
    if (trace.contexts[op->context].phase >= Phase::kBackward ||
        collective_kind(trace, *op) == CollectiveKind::kSend || writes_any(trace, *op, used)) {
      used.add_all(trace.inputs(*op));
    }
  }
  return used;
}

const Fact* first_fact(const Trace& trace, std::string_view kind) {
  const auto found = std::ranges::find(trace.facts, kind, &Fact::kind);
  return found == trace.facts.end() ? nullptr : &*found;
}

}  // namespace

StepParts::StepParts(const Trace& trace) {
  find_extent(trace);
  const Id trained = end_of_training(trace);
  for (Id op = 0; op < std::ssize(trace.ops); ++op) {
    const Phase phase = phases_.emplace_back(trace.contexts[trace.ops[op].context].phase);
    parts_.push_back(phase == Phase::kSetup || (op < begin && first_step == 0) ? Part::kSetUp
                     : op >= trained                                           ? Part::kAfterLoop
                     : op < begin || op >= end                                 ? Part::kWarmUp
                                                                               : Part::kStep);
  }
  if (std::ranges::find(phases_, Phase::kBackward) == phases_.end()) return;
  set_unused_calls_aside(trace);
  follow_gradients(trace);
  follow_messages(trace);
}

void StepParts::find_extent(const Trace& trace) {
  end = end_of_training(trace);
  steps = count_steps(trace);
  if (const Fact* warmed_up = first_fact(trace, "warmed_up")) {
    if (first_fact(trace, "steady_step") != nullptr) {
      begin = warmed_up->before;
      first_step = 1;
      steps = std::max(steps - 1, 1);
      return;
    }
    end = std::min(end, warmed_up->before);
    steps = 1;
  }
  for (const Fact& fact : trace.facts) {
    if (fact.kind != "training_ended" && fact.kind != "warmed_up") continue;
    if (fact.fields.contains("began")) {
      begin = fact.index("began", end).value_or(0);
      return;
    }
  }
}

void StepParts::set_unused_calls_aside(const Trace& trace) {
  const StorageSet used = find_used(trace);
  std::vector<bool> in_unused_call(trace.ops.size());
  std::multimap<Id, Id> outputs;
  for (const Role& role : trace.roles) {
    if (role.kind == Role::Kind::kOutput) outputs.emplace(role.before, role.value);
  }
  Id first_used = kNone;
  for (const Fact& fact : trace.facts) {
    if (fact.kind != "model_call") continue;
    const auto [first, last] = outputs.equal_range(fact.before);
    const bool is_used = first == last || std::any_of(first, last, [&](const auto& output) {
                           return used.has(output.second);
                         });
    const Id start = fact.index("first", fact.before).value_or(fact.before);
    if (is_used && first_used == kNone) first_used = start;
    for (Id op = start; !is_used && op < fact.before; ++op) in_unused_call[op] = true;
  }
  StorageSet evaluated(trace);
  for (Id index = begin; index < end; ++index) {
    const Op& op = trace.ops[index];
    // With no loop to begin the step, what precedes the model and does not reach it is set-up.
    const bool is_suspect =
        (begin == 0 && index < first_used) || evaluated.has_any(trace.inputs(op));
    const bool follows_parent = op.parent != kNone && !is_in_step(op.parent);
    if (phases_[index] == Phase::kForward &&
        (in_unused_call[index] || follows_parent || (is_suspect && !writes_any(trace, op, used)))) {
      parts_[index] = Part::kSetUp;
      for_each_written(trace, op, [&](Id value) {
        if (!used.has(value)) evaluated.add(value);
      });
    }
  }
}

/// A gradient that is sent or summed outside autograd still belongs to the backward pass.
void StepParts::follow_gradients(const Trace& trace) {
  StorageSet weights(trace);
  weights.add_roles(Role::Kind::kParameter);
  weights.add_roles(Role::Kind::kOptimizerState);
  StorageSet gradients(trace);
  int step = 0;
  for (Id index = begin; index < end; ++index) {
    const Op& op = trace.ops[index];
    const Context& context = trace.contexts[op.context];
    if (std::exchange(step, context.step) != context.step) gradients.clear();
    if (op.compound || context.recompute) continue;
    const bool is_backward = context.phase == Phase::kBackward;
    if (!is_backward && (context.module != kNone || !gradients.has_any(trace.inputs(op)))) continue;
    const auto kind = collective_kind(trace, op);
    const bool sums = kind == CollectiveKind::kAllReduce || kind == CollectiveKind::kReduce ||
                      kind == CollectiveKind::kReduceScatter;
    // One inside an op on DTensors is the optimizer's own doing.
    if ((sums || kind == CollectiveKind::kSend) && op.parent == kNone && is_in_step(index)) {
      phases_[index] = Phase::kBackward;
    }
    for_each_written(trace, op, [&](Id value) {
      // A norm or a flag of a gradient is no gradient.
      if (!weights.has(value) && trace.type_of(value).elements() > 1) gradients.add(value);
    });
  }
}

/// A message has the phase of its use, and a batch that is handed out or counted that of the
/// forward pass.
void StepParts::follow_messages(const Trace& trace) {
  StorageSet tangents(trace);
  tangents.add_roles(Role::Kind::kTangent);
  StorageSet weights(trace);
  weights.add_roles(Role::Kind::kParameter);
  std::map<Id, Id> unread;  // By storage, the `recv` that filled it.
  std::vector<Id> handed_out;
  bool has_computed = false;
  for (Id index = begin; index < end; ++index) {
    const Op& op = trace.ops[index];
    const Call::Kind kind = trace.calls[op.call].kind;
    const int step = trace.contexts[op.context].step;
    const auto collective = collective_kind(trace, op);
    if (phases_[index] == Phase::kForward) {
      has_computed = true;
      for (const Id earlier : std::exchange(handed_out, {})) {
        if (trace.contexts[trace.ops[earlier].context].step == step)
          phases_[earlier] = Phase::kForward;
      }
    } else if ((collective == CollectiveKind::kBroadcast ||
                collective == CollectiveKind::kScatter ||
                (collective == CollectiveKind::kAllReduce && !has_computed)) &&
               phases_[index] == Phase::kOptimizer && !weights.has_any(trace.inputs(op))) {
      handed_out.push_back(index);
    }
    const bool receives = collective == CollectiveKind::kRecv;
    if (kind == Call::Kind::kView || kind == Call::Kind::kWait || !is_in_step(index)) continue;
    for (const Id value : trace.inputs(op)) {
      const Id storage = trace.values[value].storage;
      if (receives && tangents.has(value)) {
        phases_[index] = Phase::kBackward;
      } else if (receives) {
        unread[storage] = index;
      } else if (const auto message = unread.extract(storage);
                 message && phases_[index] != Phase::kOptimizer) {
        phases_[message.mapped()] = phases_[index];
      }
    }
  }
}

Id end_of_training(const Trace& trace) {
  const auto all = static_cast<Id>(trace.ops.size());
  Id trained = all;
  while (trained > 0 && trace.contexts[trace.ops[trained - 1].context].phase != Phase::kBackward) {
    --trained;
  }
  const auto ended = std::ranges::find_if(trace.facts, [&](const Fact& fact) {
    return fact.before >= trained && fact.kind == "training_ended";
  });
  return ended == trace.facts.end() ? all : ended->before;
}

int count_steps(const Trace& trace) {
  int last = 0;
  for (const Context& context : trace.contexts) {
    if (context.phase == Phase::kBackward) {
      last = std::max(last, context.step);
    }
  }
  return std::min(last, std::numeric_limits<int>::max() - 1) + 1;
}

}  // namespace shardlens
