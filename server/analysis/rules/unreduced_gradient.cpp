#include <algorithm>
#include <map>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/sync_conditions.h"
#include "server/analysis/wording.h"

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

/// Whether FSDP has written one of these gradients in the step before `last` and not since.
bool is_held_back(const Trace& trace, const std::set<Id>& sharded, int step, Id last) {
  std::set<Id> stale;
  bool has_updated = false;
  for (Id id = 0; id < std::ssize(trace.ops); ++id) {
    const Op& op = trace.ops[id];
    const Context& context = trace.contexts[op.context];
    const Call& call = trace.calls[op.call];
    if (context.step != step) continue;
    has_updated = has_updated || (id >= last && context.phase == Phase::kOptimizer);
    if (context.agent != "fsdp" || context.phase != Phase::kBackward) continue;
    for (const int position : call.writes) {
      const Id storage = trace.values[trace.inputs(op)[position]].storage;
      if (id >= last) {
        stale.erase(storage);
      } else if (sharded.contains(storage)) {
        stale.insert(storage);
      }
    }
  }
  return !stale.empty() && has_updated;
}

int step_before(const Trace& trace, Id op) {
  return trace.contexts[trace.ops[op - 1].context].step;
}

/// The storages of the sharded gradients to which the last pass adds. A model that only passes a
/// gradient on, as a frozen one does, gets none for its parameters.
std::set<Id> added_to_again(const Trace& trace, Id first, Id last) {
  std::set<Id> gathered;
  for (const Op& op : trace.ops) {
    if (trace.contexts[op.context].agent != "fsdp") continue;
    for (const int position : trace.calls[op.call].writes) {
      gathered.insert(trace.values[trace.inputs(op)[position]].storage);
    }
  }
  std::map<Id, const Role*> parameters;
  for (const Role& role : trace.roles) {
    if (role.kind == Role::Kind::kParameter &&
        gathered.contains(trace.values[role.value].storage)) {
      parameters.emplace(role.value, &role);
    }
  }
  std::set<Id> earlier;
  std::set<std::pair<Id, std::string_view>> names;
  for (const Gradient& each : trace.gradients) {
    if (!parameters.contains(each.value) || each.before < first) continue;
    if (step_before(trace, each.before) != step_before(trace, last)) break;
    if (each.before <= last) {
      earlier.insert(each.value);
    } else if (earlier.contains(each.value) && trace.values[each.gradient].before >= last) {
      names.emplace(parameters.at(each.value)->module, parameters.at(each.value)->name);
    }
  }
  std::set<Id> sharded;
  for (const Role& role : trace.roles) {
    if (role.kind == Role::Kind::kGradient && trace.type_of(role.value).is_dtensor() &&
        names.contains({role.module, role.name})) {
      sharded.insert(trace.values[role.value].storage);
    }
  }
  return sharded;
}

/// Whether the `if` holds the update, and the loop was left before a last window that is short.
bool may_step_early(const Trace& trace, const WiderCondition& wider) {
  std::set<int> steps;
  for (const Op& op : trace.ops) {
    const Context& context = trace.contexts[op.context];
    if (context.phase == Phase::kOptimizer && !trace.calls[op.call].writes.empty() &&
        !steps.contains(context.step) && trace.runs_within(op, wider.body)) {
      steps.insert(context.step);
    }
  }
  return !steps.empty() && std::ranges::any_of(trace.facts, [&](const Fact& fact) {
    const Location header = trace.location_of_frame(fact.frame);
    if (fact.kind != "loop_left" || header.file != wider.loop.file ||
        header.range.begin.line != wider.loop.range.begin.line) {
      return false;
    }
    const auto window = static_cast<std::int64_t>(fact.number("iterations")) / std::ssize(steps);
    const auto length = static_cast<std::int64_t>(fact.number("length"));
    return window > 1 && (length == 0 || length % window != 0);
  });
}

void find_early_steps(const Evidence& evidence, Findings& findings) {
  if (evidence.ranks().empty() || evidence.ranks().front()->world_size == 1) return;
  for (const WiderCondition& wider : find_wider_conditions(evidence.sources())) {
    if (!may_step_early(*evidence.ranks().front(), wider)) continue;
    Diagnostic diagnostic{
        .severity = Severity::kWarning,
        .message = fmt::format("the optimizer also steps when `{}`, but the gradients are not "
                               "reduced then",
                               first_line(wider.extra)),
        .location = wider.sync,
        .label = "this decides whether they are",
        .help = {"use one condition for the reduction and for the step"}};
    relate(diagnostic, wider.condition, "the optimizer steps under this one");
    findings.push_back(std::move(diagnostic));
  }
}

void find_unreduced_gradient(const Evidence& evidence, Findings& findings) {
  find_early_steps(evidence, findings);
  for (const Trace* trace : evidence.ranks()) {
    // A pipeline's schedule reduces each stage by itself, after that stage's last backward pass.
    const auto is_a_stage = [](const Region& region) { return region.name.starts_with("stage="); };
    if (std::ranges::any_of(trace->regions, is_a_stage)) continue;
    const bool ran_to_the_end = trace->ending == Trace::Ending::kFinished;
    for (const auto& [step, passes] : backward_passes(*trace)) {
      if (passes.size() > 1 && ran_to_the_end &&
          is_held_back(*trace, added_to_again(*trace, passes.front(), passes.back()), step,
                       passes.back())) {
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
    .summary =
        "the gradients' reduction is switched off in the micro-batch before the optimizer's step",
    .explanation = R"(While its reduction is off, `fully_shard` keeps gradients aside, where the
optimizer does not see them. If it is off in the last micro-batch, the step lacks those gradients, and
they leak into the next one. That is the same on one GPU, so no comparison of the two shows it.

The last micro-batches of an epoch often make a shorter step, which the simulation does not reach. So
it is a warning when the step's `if` has an alternative that the condition of `no_sync`,
`require_backward_grad_sync` or `set_requires_gradient_sync` in the same loop lacks.)",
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
