#include "server/analysis/variance/updates.h"

namespace shardlens::variance {

Updates::Updates(const Trace& trace, const Axis& axis, const Store& store)
    : trace_(trace), axis_(axis), store_(store) {
  for (const Role& role : trace.roles) {
    const TensorType& type = trace.type_of(role.value);
    if (role.kind == Role::Kind::kParameter &&
        by_name_.try_emplace({role.module, role.name}, parameters_.size()).second) {
      // What a DTensor is on its own axes is declared, and checked elsewhere.
      parameters_.push_back({type.is_dtensor() && axis.declared(type) ? kNone : role.value});
    }
  }
}

void Updates::catch_up(Id op) {
  for (; next_role_ < trace_.roles.size() && trace_.roles[next_role_].before <= op; ++next_role_) {
    const Role& role = trace_.roles[next_role_];
    const auto parameter = by_name_.find({role.module, role.name});
    if (role.kind == Role::Kind::kGradient && parameter != by_name_.end() &&
        parameters_[parameter->second].value != kNone) {
      const HeldGradient gradient{role.value, parameter->second};
      gradients_.emplace(trace_.values[role.value].storage, gradient);
      look_at(gradient, kNone);
    }
  }
}

void Updates::note_op(Id op) {
  const Op& ran = trace_.ops[op];
  const Call& call = trace_.calls[ran.call];
  for (const int position : call.writes) {
    const Id storage = trace_.values[trace_.inputs(ran)[position]].storage;
    for (auto [held, end] = gradients_.equal_range(storage); held != end; ++held) {
      look_at(held->second, op);
    }
  }
  const Context& context = trace_.contexts[ran.context];
  const bool is_by_wrapper =
      context.phase == Phase::kBackward && (context.agent == "ddp" || context.agent == "fsdp");
  const auto is_gradient = [&](Id value) {
    return gradients_.contains(trace_.values[value].storage);
  };
  if (first_reduction_ == kNone && call.collective && !call.collective->reduce.empty() &&
      (is_by_wrapper ||
       (ran.parent == kNone && std::ranges::any_of(trace_.inputs(ran), is_gradient)))) {
    const Axis::Relation relation = axis_.relation(call.collective->group);
    const bool covers = relation == Axis::Relation::kEqual || relation == Axis::Relation::kEncloses;
    first_reduction_ = covers ? op : kNone;
  }
}

void Updates::note_delivery(const Gradient& gradient) {
  const TensorType& type = trace_.type_of(gradient.gradient);
  if (!type.is_dtensor() || !axis_.declared(type)) {
    ++(store_.read(gradient.gradient).same() ? equal_deliveries_ : other_deliveries_);
  }
}

void Updates::look_at(const HeldGradient& gradient, Id op) {
  Parameter& parameter = parameters_[gradient.parameter];
  const State state = store_.read(gradient.value);
  const bool is_same = store_.read(parameter.value).same();
  if (is_same && state.same() && !state.zero) {
    parameter.is_replica = true;
    parameter.spoiled_at = kNone;
  } else if (is_same && state.differs() && parameter.spoiled_at == kNone) {
    parameter.spoiled_at = op;
  }
}

std::vector<Contradiction> Updates::contradictions() const {
  std::vector<Contradiction> found;
  for (const Parameter& parameter : parameters_) {
    const State state = parameter.is_replica ? store_.read(parameter.value) : State{};
    if (state.differs() && !state.mixed && !state.blank) {
      found.push_back({.kind = Contradiction::Kind::kUpdateDiffers,
                       .trace = &trace_,
                       .op = parameter.spoiled_at == kNone ? state.cause : parameter.spoiled_at,
                       .value = parameter.value,
                       .state = state});
    }
  }
  if (first_reduction_ != kNone && equal_deliveries_ > 0 && other_deliveries_ == 0) {
    found.push_back({.kind = Contradiction::Kind::kEqualGradientsReduced,
                     .trace = &trace_,
                     .op = first_reduction_});
  }
  std::erase_if(found, [](const Contradiction& each) { return each.op == kNone; });
  return found;
}

}  // namespace shardlens::variance
