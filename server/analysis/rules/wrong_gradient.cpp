#include <algorithm>
#include <cstddef>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/analysis/fixes.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/variance/explanation.h"
#include "server/analysis/variance/operators.h"
#include "server/analysis/wording.h"
#include "server/trace/notation.h"

namespace shardlens::rules {
namespace {

/// The DTensor that `to_local` or `full_tensor` was called on.
Id forward_tensor(const Trace& trace, const Op& backward) {
  if (backward.origin == kNone || trace.ops[backward.origin].input_count == 0) {
    return kNone;
  }
  return trace.inputs(trace.ops[backward.origin])[0];
}

/// The gradient's placements with `Partial()` on the axes where it differs; none when they are not
/// the same every time the line runs.
std::optional<std::vector<Placement>> true_placements(const Repeated& repeated) {
  std::optional<std::vector<Placement>> agreed;
  for (const Contradiction* each : repeated.all) {
    const Trace& trace = *each->trace;
    const TensorType& type = trace.type_of(trace.outputs(trace.ops[each->op])[0]);
    std::vector<Placement> placements = type.placements;
    const std::vector<Id>& groups = trace.meshes[type.mesh].groups;
    for (std::size_t axis = 0; axis < std::min(placements.size(), groups.size()); ++axis) {
      if (groups[axis] != kNone &&
          std::ranges::any_of(repeated.all, [&](const Contradiction* other) {
            return other->axis == spell_group(trace.groups[groups[axis]]);
          })) {
        placements[axis] = {.kind = Placement::Kind::kPartial, .reduce = "sum"};
      }
    }
    if (placements == type.placements || (agreed && *agreed != placements)) {
      return std::nullopt;
    }
    agreed = placements;
  }
  return agreed;
}

Diagnostic of_boundary(const Repeated& repeated, const Sources& sources) {
  const Contradiction& first = repeated.first();
  const Trace& trace = *first.trace;
  const auto call = sources.call(repeated.location);
  const bool unwraps =
      call && call->receiver && (call->name == "to_local" || call->name == "full_tensor");
  const std::string receiver =
      unwraps ? sources.excerpt({repeated.location.file, *call->receiver}) : "";
  const std::string name = receiver.empty()
                               ? name_of(trace, sources, forward_tensor(trace, trace.ops[first.op]),
                                         "a replicated tensor")
                               : fmt::format("`{}`", receiver);
  Diagnostic diagnostic{
      .severity = Severity::kError,
      .message =
          fmt::format("{} gets a different gradient on each {} rank, but it is taken as replicated",
                      name, repeated.axes()),
      .location = repeated.location,
      .label = "later combined with " + spell_cause(first, sources)};
  relate_cause(diagnostic, first);
  Fix fix{.title = "Declare the gradient Partial"};
  const auto placements = unwraps ? true_placements(repeated) : std::nullopt;
  const auto list = placements
                        ? spell_placement_list(sources, repeated.location.file, *placements, fix)
                        : std::nullopt;
  if (list) {
    diagnostic.help = {fmt::format("{}.{}(grad_placements={})", receiver, call->name, *list)};
    fix.edits.push_back(set_only_argument(repeated.location.file, *call, "grad_placements", *list));
    diagnostic.fixes.push_back(std::move(fix));
  } else {
    diagnostic.help = {fmt::format("declare the gradient `Partial()` on {}: with `grad_placements` "
                                   "of `to_local`, or `in_grad_placements` of `local_map`",
                                   repeated.axes()),
                       "if the ranks were meant to compute the same, give them the same data"};
  }
  return diagnostic;
}

/// The names of the first few parameters, and how many there are beyond those.
std::string list_other_parameters(const Repeated& repeated, const Sources& sources) {
  constexpr std::size_t kNamed = 3;
  const Contradiction& first = repeated.first();
  std::set<Id> others;
  for (const Contradiction* each : repeated.all) {
    if (each->trace == first.trace && each->value != first.value) {
      others.insert(each->value);
    }
  }
  std::vector<std::string> names;
  for (const Id value : others) {
    if (names.size() < kNamed) {
      names.push_back(name_of(*first.trace, sources, value, "another parameter"));
    }
  }
  if (others.size() > kNamed) {
    names.push_back(fmt::format("and {} more", others.size() - kNamed));
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

/// Whether the gradient became a pending sum as that of a layer's input, not as the parameter's.
bool lacks_sum_for_input(const Contradiction& first) {
  const Trace& trace = *first.trace;
  const Op& op = trace.ops[first.op];
  return op.output_count == 1 && !op.compound &&
         variance::classify(trace.calls[op.call]).family == variance::Family::kProduct &&
         trace.type_of(trace.outputs(op)[0]).elements() != trace.type_of(first.value).elements();
}

Diagnostic of_parameter(const Repeated& repeated, const Sources& sources) {
  const Contradiction& first = repeated.first();
  const Trace& trace = *first.trace;
  const bool is_a_shard = first.state.source == variance::State::Source::kPlacement;
  Diagnostic diagnostic{
      .severity = Severity::kError,
      .message = fmt::format("{} gets a different gradient on each {} rank, and nothing sums them",
                             name_of(trace, sources, first.value, "a parameter"), repeated.axes()),
      .location = repeated.location,
      .label = "the gradient here depends on " + spell_cause(first, sources),
      .notes = {"the parameter starts the same on these ranks, and will drift apart"},
      .help = {
          fmt::format("all-reduce the gradient over {}, or let torch do it: {}", repeated.axes(),
                      !is_a_shard ? "`fully_shard` or DDP around all of the model"
                                  : "`SequenceParallel()` in the plan, or a replicated DTensor")}};
  if (lacks_sum_for_input(first)) {
    diagnostic.help = {fmt::format(
        "each rank has one term of the gradient of this layer's input: pass the input through a "
        "function that all-reduces over {} in its backward",
        repeated.axes())};
  } else if (!is_a_shard && std::ranges::count(trace.contexts, "ddp", &Context::agent) > 0) {
    diagnostic.help = {
        "call the model through DDP, with this parameter in it, and leave `no_sync` "
        "for the last micro-batch before the optimizer's step"};
  }
  if (const std::string others = list_other_parameters(repeated, sources); !others.empty()) {
    diagnostic.notes.push_back("the same holds for " + others);
  }
  relate_cause(diagnostic, first);
  relate_callers(diagnostic, trace, trace.contexts[trace.ops[first.op].context].frame);
  return diagnostic;
}

void find_wrong_gradient(const Evidence& evidence, Findings& findings) {
  using Kind = Contradiction::Kind;
  for (const Repeated& repeated : contradictions_of(evidence, {Kind::kGradientDiffers})) {
    findings.push_back(of_boundary(repeated, evidence.sources()));
  }
  for (const Repeated& repeated : contradictions_of(evidence, {Kind::kParameterDiffers})) {
    findings.push_back(of_parameter(repeated, evidence.sources()));
  }
}

}  // namespace

const Rule kWrongGradient{
    .name = "wrong-gradient",
    .severity = Severity::kError,
    .summary = "a gradient that differs between ranks is taken as replicated",
    .explanation = R"(When every rank applies the same weight to its own shard of the data, each
computes only a part of the weight's gradient. DTensor knows that and sums the parts, but not
across `to_local()` or `full_tensor()`, which by default declare the gradient to lie as the
tensor did, and not for a plain parameter. The loss is right, nothing raises, and the replicas
drift apart.

Nothing is reported when the gradient is reduced later: by hand, by DDP or by FSDP. A plain
parameter that only sees different batches is reported once its gradient changes it.)",
    .bad = R"py(
gain = nn.Parameter(distribute_tensor(torch.ones(8), mesh, [Replicate()]))
x = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)])
y = x.to_local() * gain.to_local()
DTensor.from_local(y, mesh, [Shard(0)]).sum().backward()
)py",
    .good = R"py(
gain = nn.Parameter(distribute_tensor(torch.ones(8), mesh, [Replicate()]))
x = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)])
y = x.to_local() * gain.to_local(grad_placements=[Partial()])
DTensor.from_local(y, mesh, [Shard(0)]).sum().backward()
)py",
    .is_silent_fault = true,
    .check = find_wrong_gradient,
};

}  // namespace shardlens::rules
