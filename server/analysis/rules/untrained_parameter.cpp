#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/wording.h"

namespace shardlens::rules {
namespace {

Id top_level_of(const Trace& trace, Id module) {
  while (module != kNone && trace.modules[module].parent != kNone) {
    module = trace.modules[module].parent;
  }
  return module;
}

/// By storage. An optimizer of master weights, or an update by hand, trains a parameter too.
std::vector<bool> find_updated(const Trace& trace) {
  std::vector<bool> updated(trace.storages.size());
  bool has_gradients = false;
  for (const Op& op : trace.ops) {
    const Context& context = trace.contexts[op.context];
    has_gradients = has_gradients || context.phase == Phase::kBackward;
    for (const int position : trace.calls[op.call].writes) {
      const Id storage = trace.values[trace.inputs(op)[position]].storage;
      if (has_gradients && storage != kNone && context.agent.empty() &&
          context.phase != Phase::kSetup) {
        updated[storage] = true;
      }
    }
  }
  return updated;
}

/// To leave out of the optimizer what exists already is a way to freeze it.
bool is_left_out_by_mistake(const Trace& trace, const Fact& fact, Id storage) {
  const Id module = fact.index("module", trace.modules.size()).value_or(kNone);
  const Id sibling = fact.index("sibling", trace.modules.size()).value_or(kNone);
  const bool is_newer = trace.storages[storage].before >= fact.number("created");
  const bool is_of_its_model =
      sibling != kNone && top_level_of(trace, sibling) == top_level_of(trace, module);
  return fact.flag("replaces") || (is_newer && (fact.flag("idle") || is_of_its_model));
}

void find_idle_steps(const Trace& trace, const Sources& sources, Findings& findings) {
  if (!trace.has_fact("idle_step")) return;
  const std::vector<bool> updated = find_updated(trace);
  std::map<Id, Id> first_gradients;
  for (const Gradient& each : trace.gradients) first_gradients.emplace(each.value, each.before);
  std::map<Id, std::vector<Id>> by_step;
  for (const Fact& fact : trace.facts) {
    const auto value = fact.index("value", trace.values.size());
    const auto gradient = first_gradients.find(value.value_or(kNone));
    if (fact.kind != "idle_step" || gradient == first_gradients.end() ||
        gradient->second > fact.before) {
      continue;
    }
    if (updated[trace.values[gradient->first].storage]) return;
    by_step[fact.frame].push_back(gradient->first);
  }
  for (const auto& [frame, values] : by_step) {
    Diagnostic diagnostic{
        .severity = Severity::kWarning,
        .message = fmt::format("this step changes nothing: `.grad` of {} is None again by now",
                               list_names(trace, sources, values)),
        .location = trace.location_of_frame(frame),
        .label = "the optimizer skips a parameter without a gradient",
        .help = {"call `zero_grad` after the step; if a wrapper moves the gradients, as "
                 "Megatron's DDP does to `main_grad`, use its own optimizer"},
        .ranks = {trace.rank}};
    relate_callers(diagnostic, trace, frame);
    findings.push_back(std::move(diagnostic));
  }
}

void find_untrained_parameter(const Evidence& evidence, Findings& findings) {
  for (const Trace* trace : evidence.ranks()) {
    if (trace->ending != Trace::Ending::kFinished) continue;
    find_idle_steps(*trace, evidence.sources(), findings);
    if (!trace->has_fact("unheld_parameter")) continue;
    const std::vector<bool> updated = find_updated(*trace);
    std::map<Id, std::vector<Id>> by_optimizer;
    for (const Fact& fact : trace->facts) {
      const auto value = fact.index("value", trace->values.size());
      const Id storage = value ? trace->values[*value].storage : kNone;
      if (fact.kind == "unheld_parameter" && storage != kNone && !updated[storage] &&
          is_left_out_by_mistake(*trace, fact, storage)) {
        by_optimizer[fact.frame].push_back(*value);
      }
    }
    for (const auto& [frame, values] : by_optimizer) {
      const bool is_one = values.size() == 1;
      Diagnostic diagnostic{
          .severity = Severity::kError,
          .message = fmt::format(
              "{} {}, but no optimizer holds {}", list_names(*trace, evidence.sources(), values),
              is_one ? "gets a gradient" : "get gradients", is_one ? "it" : "them"),
          .location = trace->location_of_frame(frame),
          .label = "this holds the parameters that the model had until then",
          .help = {"create the optimizer last: after `fully_shard`, `parallelize_module`, "
                   "`to_empty` and any change to the model's layers"},
          .ranks = {trace->rank}};
      const Value& first = trace->values[values.front()];
      const Id made = std::min<Id>(trace->storages[first.storage].before,
                                   static_cast<Id>(trace->ops.size()) - 1);
      relate(diagnostic, trace->location_of(trace->ops[made]), "this makes a new parameter");
      relate_callers(diagnostic, *trace, frame);
      findings.push_back(std::move(diagnostic));
    }
  }
}

}  // namespace

const Rule kUntrainedParameter{
    .name = "untrained-parameter",
    .severity = Severity::kError,
    .summary = "the optimizer holds other parameters than those that get gradients",
    .explanation = R"(An optimizer keeps the tensors that it was given. `fully_shard`,
`parallelize_module`, `to_empty` and `load_state_dict(assign=True)` put new tensors into the model,
and so does a layer that is added or replaced. An optimizer from before that steps without an error,
and changes nothing. So does one whose gradients were cleared or moved after the backward pass,
which is a warning.

A parameter that existed when the optimizer was created, and was left out, counts as frozen on
purpose.)",
    .bad = R"py(
model = nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
parallelize_module(model, mesh, ColwiseParallel(output_layouts=Replicate()))
model(torch.ones(4, 8)).sum().backward()
optimizer.step()
)py",
    .good = R"py(
model = nn.Linear(8, 8)
parallelize_module(model, mesh, ColwiseParallel(output_layouts=Replicate()))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.ones(4, 8)).sum().backward()
optimizer.step()
)py",
    .is_silent_fault = true,
    .check = find_untrained_parameter,
};

}  // namespace shardlens::rules
