#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"

namespace shardlens::rules {
namespace {

/// By step, the op with which each of its backward passes begins.
std::map<int, std::vector<Id>> backward_passes(const Trace& trace) {
  std::map<int, std::vector<Id>> passes;
  for (const Role& role : trace.roles) {
    if (role.kind == Role::Kind::kLoss && role.before > 0) {
      const Context& context = trace.contexts[trace.ops[role.before - 1].context];
      if (context.phase != Phase::kSetup) passes[context.step].push_back(role.before);
    }
  }
  return passes;
}

/// Whether FSDP has written a sharded gradient in the step before `last` and not since.
bool is_held_back(const Trace& trace, const std::set<Id>& sharded, int step, Id last) {
  bool wrote_earlier = false;
  bool has_updated = false;
  for (Id id = 0; id < std::ssize(trace.ops); ++id) {
    const Op& op = trace.ops[id];
    const Context& context = trace.contexts[op.context];
    const Call& call = trace.calls[op.call];
    if (context.step != step) continue;
    has_updated = has_updated || (id >= last && context.phase == Phase::kOptimizer);
    if (context.agent != "fsdp" || context.phase != Phase::kBackward) continue;
    if (std::ranges::any_of(call.writes, [&](int position) {
          return sharded.contains(trace.values[trace.inputs(op)[position]].storage);
        })) {
      if (id >= last) return false;
      wrote_earlier = true;
    }
  }
  return wrote_earlier && has_updated;
}

/// A model that only passes a gradient on, as a frozen one does, gets none for its parameters.
bool gets_gradients_again(const Trace& trace, Id first, Id last) {
  std::set<Id> gathered;
  for (const Op& op : trace.ops) {
    if (trace.contexts[op.context].agent != "fsdp") continue;
    for (const int position : trace.calls[op.call].writes) {
      gathered.insert(trace.values[trace.inputs(op)[position]].storage);
    }
  }
  std::set<Id> parameters;
  for (const Role& role : trace.roles) {
    if (role.kind == Role::Kind::kParameter &&
        gathered.contains(trace.values[role.value].storage)) {
      parameters.insert(role.value);
    }
  }
  std::set<Id> earlier;
  for (const Gradient& each : trace.gradients) {
    if (!parameters.contains(each.value) || each.before < first) continue;
    if (each.before <= last) {
      earlier.insert(each.value);
    } else if (earlier.contains(each.value) && trace.values[each.gradient].before >= last) {
      return true;
    }
  }
  return false;
}

void find_unreduced_gradient(const Evidence& evidence, Findings& findings) {
  for (const Trace* trace : evidence.ranks()) {
    // A pipeline's schedule reduces each stage by itself, after that stage's last backward pass.
    const auto is_a_stage = [](const Region& region) { return region.name.starts_with("stage="); };
    if (std::ranges::any_of(trace->regions, is_a_stage)) continue;
    std::set<Id> sharded;
    for (const Role& role : trace->roles) {
      if (role.kind == Role::Kind::kGradient && trace->type_of(role.value).is_dtensor()) {
        sharded.insert(trace->values[role.value].storage);
      }
    }
    const bool ran_to_the_end = trace->ending == Trace::Ending::kFinished;
    for (const auto& [step, passes] : backward_passes(*trace)) {
      if (passes.size() > 1 && ran_to_the_end &&
          is_held_back(*trace, sharded, step, passes.back()) &&
          gets_gradients_again(*trace, passes.front(), passes.back())) {
        findings.push_back(
            {.severity = Severity::kError,
             .message = "FSDP does not reduce the last micro-batch's gradients, so the optimizer "
                        "steps without them",
             .location = trace->location_of(trace->ops[passes.back() - 1]),
             .help = {"switch `set_requires_gradient_sync` and `set_requires_all_reduce` on for "
                      "the last micro-batch before the step"},
             .ranks = {trace->rank}});
      }
    }
  }
}

}  // namespace

const Rule kUnreducedGradient{
    .name = "unreduced-gradient",
    .severity = Severity::kError,
    .summary = "FSDP's reduction is switched off in the micro-batch before the optimizer's step",
    .explanation = R"(While its reduction is off, `fully_shard` keeps gradients aside, where the
optimizer does not see them. If it is off in the last micro-batch, the step lacks those gradients, and
they leak into the next one. That is the same on one GPU, so no comparison of the two shows it.)",
    .bad = R"py(
from torch.distributed.fsdp import fully_shard

model = fully_shard(nn.Linear(8, 8), mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for index in range(2):
    model.set_requires_gradient_sync(index == 0)
    model(torch.ones(4, 8) * dist.get_rank()).sum().backward()
optimizer.step()
)py",
    .good = R"py(
from torch.distributed.fsdp import fully_shard

model = fully_shard(nn.Linear(8, 8), mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for index in range(2):
    model.set_requires_gradient_sync(index == 1)
    model(torch.ones(4, 8) * dist.get_rank()).sum().backward()
optimizer.step()
)py",
    .is_silent_fault = true,
    .check = find_unreduced_gradient,
};

}  // namespace shardlens::rules
