#include "server/analysis/estimate/step.h"

#include <algorithm>

#include "server/analysis/collectives.h"
#include "server/analysis/cost.h"

namespace shardlens::estimate {

Step::Step(const Trace& trace)
    : trace(trace),
      parts(trace),
      first(parts.begin),
      end(parts.end),
      uses_gpu(!std::ranges::all_of(trace.storages, &Storage::on_host)),
      holds_optimizer_state(trace.storages.size()),
      holds_gradient(trace.storages.size()) {
  const int last = parts.first_step + parts.steps - 1;
  is_first_step = last == 0;
  const auto has_begun = [&](const Context& context) {
    return context.step >= last &&
           (context.phase == Phase::kForward || context.phase == Phase::kBackward);
  };
  while (first < end && !(has_begun(context_of(first)) && parts.is_in_step(first))) ++first;

  for (const Role& role : trace.roles) {
    const Id storage = trace.values[role.value].storage;
    if (storage == kNone) continue;
    if (role.kind == Role::Kind::kOptimizerState) holds_optimizer_state[storage] = true;
    if (role.kind == Role::Kind::kGradient) holds_gradient[storage] = true;
  }
  const auto settings = std::ranges::find(trace.facts, "cuda_settings", &Fact::kind);
  if (settings != trace.facts.end()) {
    tf32_matmul = settings->flag("tf32_matmul");
    tf32_convolution = settings->flag("tf32_convolution");
    allocator_options = settings->text("allocator");
  }
}

bool Step::repeats(Id op) const {
  const Op& ran = trace.ops[op];
  if (ran.failed || parts.part_of(op) == StepParts::Part::kSetUp) return false;
  if (trace.calls[ran.call].kind != Call::Kind::kFactory || ran.output_count == 0) return true;
  const Id storage = trace.values[trace.outputs(ran).front()].storage;
  return storage == kNone || !holds_optimizer_state[storage];
}

bool has_whole_step(const Trace& trace) {
  if (trace.ops.empty() || trace.ending == Trace::Ending::kNotYet) return false;
  if (trace.ending == Trace::Ending::kFinished) return true;
  const Id end = end_of_training(trace);
  const auto ends_loop = [&](const Fact& fact) {
    return fact.kind == "training_ended" && fact.before == end;
  };
  if (std::ranges::any_of(trace.facts, ends_loop)) return true;
  // A loop that is not in the user's code can only be stopped, at the start of the next step.
  const int steps = count_steps(trace);
  return trace.ending == Trace::Ending::kStopped &&
         std::ranges::any_of(trace.contexts,
                             [&](const Context& context) { return context.step >= steps; });
}

}  // namespace shardlens::estimate
