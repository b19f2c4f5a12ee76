#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/rules/rules.h"
#include "server/analysis/variance/explanation.h"
#include "server/analysis/wording.h"

namespace shardlens::rules {
namespace {

std::string way_out(const Repeated& repeated) {
  if (repeated.first().state.source == variance::State::Source::kRandom) {
    return fmt::format(
        "seed the ranks of {} alike, for example by their data-parallel rank, or broadcast the "
        "tensor",
        repeated.axes());
  }
  if (repeated.first().state.source == variance::State::Source::kPlacement) {
    return "declare it as it lies, with `Shard(dim)` or the style's `input_layouts`";
  }
  return fmt::format(
      "give all ranks of {} the same data, or declare it as it lies, with `Shard(dim)` or the "
      "style's `input_layouts`",
      repeated.axes());
}

Diagnostic of_update(const Repeated& repeated, const Sources& sources) {
  const Contradiction& first = repeated.first();
  const Trace& trace = *first.trace;
  std::vector<Id> parameters;
  for (const Contradiction* each : repeated.all) {
    if (each->trace == first.trace && each->axis == first.axis) {
      parameters.push_back(each->value);
    }
  }
  const bool accumulates = trace.contexts[trace.ops[first.op].context].phase == Phase::kBackward;
  Diagnostic diagnostic{
      .message =
          fmt::format("{} {} the same on the ranks of {} after the step",
                      list_names(trace, sources, parameters),
                      parameters.size() == 1 ? "is no longer" : "are no longer", repeated.axes()),
      .location = repeated.location,
      .label = accumulates ? "this gradient is added after the last reduction"
                           : "the update here depends on " + spell_cause(first, sources),
      .help = {accumulates ? "leave `no_sync` for the last micro-batch before the optimizer's step"
                           : fmt::format("all-reduce over {} what scales or changes the gradient, "
                                         "such as its norm",
                                         repeated.axes())}};
  relate_cause(diagnostic, first);
  return diagnostic;
}

void find_replica_divergence(const Evidence& evidence, Findings& findings) {
  using Kind = Contradiction::Kind;
  // A wrong gradient has its own finding, and this would only follow from it.
  if (contradictions_of(evidence, {Kind::kParameterDiffers, Kind::kGradientDiffers}).empty()) {
    for (const Repeated& repeated : contradictions_of(evidence, {Kind::kUpdateDiffers})) {
      findings.push_back(of_update(repeated, evidence.sources()));
    }
  }
  const Sources& sources = evidence.sources();
  for (const Repeated& repeated : contradictions_of(evidence, {Kind::kReplicaDiffers})) {
    const Contradiction& first = repeated.first();
    const Trace& trace = *first.trace;
    const std::string name = name_of(trace, sources, first.value, "a tensor");
    const bool is_cause = name == name_of(trace, sources, first.state.witness, "a tensor");
    Diagnostic diagnostic{
        .message = fmt::format("{} differs between the ranks of {}, but it is declared replicated",
                               name, repeated.axes()),
        .location = repeated.location,
        .label =
            is_cause ? "it " + spell_reason(first) : "it comes from " + spell_cause(first, sources),
        .help = {way_out(repeated)}};
    const Context& context = trace.contexts[trace.ops[first.op].context];
    if (context.module != kNone && !trace.modules[context.module].path.empty()) {
      diagnostic.notes.push_back(
          fmt::format("this happens in the module `{}`", trace.modules[context.module].path));
    }
    relate_cause(diagnostic, first);
    relate_callers(diagnostic, trace, context.frame);
    findings.push_back(std::move(diagnostic));
  }
}

}  // namespace

const Rule kReplicaDivergence{
    .name = "replica-divergence",
    .severity = Severity::kWarning,
    .summary = "data that differs between ranks is declared replicated, or changes a replica",
    .explanation = R"(`DTensor.from_local(x, mesh, [Replicate()])` checks nothing, and
`ColwiseParallel` does just that with its input. If the ranks of a tensor-parallel group load
different batches, or draw different dropout masks, their partial results are summed all the
same, and the output belongs to no input.

A parameter whose gradient was the same on all ranks must also be the same after the optimizer's
step. It is not if each rank clips by the norm of its own shards, or if `no_sync` covers the last
micro-batch.)",
    .bad = R"py(
layer = parallelize_module(nn.Linear(8, 8), mesh, ColwiseParallel())
data = torch.randn(2, 4, 8)
y = layer(data[dist.get_rank()])
)py",
    .good = R"py(
layer = parallelize_module(nn.Linear(8, 8), mesh, ColwiseParallel())
data = torch.randn(2, 4, 8)
y = layer(data[0])
)py",
    .is_silent_fault = true,
    .check = find_replica_divergence,
};

}  // namespace shardlens::rules
