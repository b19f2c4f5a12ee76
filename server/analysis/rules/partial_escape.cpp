#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/fixes.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/variance/explanation.h"
#include "server/analysis/wording.h"
#include "server/trace/notation.h"

namespace shardlens::rules {
namespace {

using Kind = Contradiction::Kind;

/// A collective may only be added where no rank would be left out of it.
bool runs_on_all_ranks(const Evidence& evidence, const Location& location) {
  return evidence.all_ranks_ended() &&
         std::ranges::all_of(evidence.ranks(), [&](const Trace* trace) {
           return std::ranges::any_of(trace->contexts, [&](const Context& context) {
             return trace->location_of_frame(context.frame) == location;
           });
         });
}

/// `total.item()` and `float(total)` get a `full_tensor()`; `total.to_local()` becomes one.
std::optional<TextEdit> complete_the_sum(const Contradiction& first, const Location& read,
                                         const Evidence& evidence) {
  const Trace& trace = *first.trace;
  const Sources& sources = evidence.sources();
  const bool direct = trace.type_of(first.value).is_dtensor();
  const Location location = direct ? read : location_of_op(trace, first.state.summed_at);
  const auto call = sources.call(location);
  if (!call || !runs_on_all_ranks(evidence, location)) {
    return std::nullopt;
  }
  if (direct && call->name == "item" && call->receiver) {
    return call_on(sources, {location.file, *call->receiver}, "full_tensor()");
  }
  if (direct && (call->callee == "float" || call->callee == "int") && call->arguments.size() == 1) {
    return call_on(sources, {location.file, call->arguments[0].value}, "full_tensor()");
  }
  if (!direct && call->name == "to_local" && call->arguments.empty() &&
      first.state.sum == variance::State::Sum::kDeclared) {
    const TensorType& type = trace.type_of(trace.inputs(trace.ops[first.state.summed_at])[0]);
    if (std::ranges::count(type.placements, Placement::Kind::kShard, &Placement::kind) == 0) {
      return TextEdit{{location.file, call->name_range}, "full_tensor"};
    }
  }
  return std::nullopt;
}

Diagnostic of_pending(const Repeated& repeated, const Evidence& evidence) {
  const Contradiction& first = repeated.first();
  const Trace& trace = *first.trace;
  const TensorType& type = trace.type_of(first.value);
  std::string use = "it is read as if it were the value";
  if (first.kind == Kind::kPendingDeclared) {
    use = "it is declared " +
          spell_placements_on_axes(trace, trace.type_of(trace.outputs(trace.ops[first.op])[0]));
  } else if (first.kind == Kind::kPendingNonlinear) {
    use =
        fmt::format("`{}` is applied to it", operator_name(trace.calls[trace.ops[first.op].call]));
  }
  Diagnostic diagnostic{
      .message = fmt::format(
          "{} is only this rank's part of a result that is pending on {}, but {}",
          name_of(trace, evidence.sources(), first.value, "the tensor"), repeated.axes(), use),
      .location = repeated.location,
      .label = type.is_dtensor()
                   ? spell_placements_on_axes(trace, type) + ": each rank gets another number"
                   : "the sum over the ranks has not been taken"};
  relate(diagnostic, location_of_op(trace, first.state.summed_at),
         "each rank has one part from here on");
  if (first.kind == Kind::kPendingDeclared) {
    diagnostic.help = {"declare it `Partial()`, or all-reduce it first"};
  } else if (type.is_dtensor() || first.state.sum == variance::State::Sum::kDeclared) {
    diagnostic.help = {"call `full_tensor()` first, on every rank"};
    if (auto edit = complete_the_sum(first, repeated.location, evidence)) {
      diagnostic.fixes.push_back({"Complete the sum with full_tensor()", {std::move(*edit)}});
    }
  } else {
    diagnostic.help = {fmt::format("all-reduce it over {} first", repeated.axes())};
  }
  return diagnostic;
}

Diagnostic of_full_term(const Repeated& repeated) {
  const Contradiction& first = repeated.first();
  Diagnostic diagnostic{
      .message = fmt::format("a term that every {} rank holds in full is added before the sum over "
                             "the ranks, so it counts once for each",
                             repeated.axes()),
      .location = location_of_op(*first.trace, first.state.full_term),
      .label = "every rank adds it here",
      .help = {"add it after the sum, or on one rank only, or divide it by the number of ranks"}};
  relate(diagnostic, repeated.location, "the ranks' results are summed here");
  return diagnostic;
}

Diagnostic of_summed_again(const Repeated& repeated, const Sources& sources) {
  const Contradiction& first = repeated.first();
  const Trace& trace = *first.trace;
  const bool backward = trace.contexts[trace.ops[first.op].context].phase == Phase::kBackward;
  Diagnostic diagnostic{
      .message = fmt::format(
          "{} is already complete on every {} rank, so this sum multiplies it by their number",
          backward ? "the gradient" : name_of(trace, sources, first.value, "the tensor"),
          repeated.axes()),
      .location = repeated.location,
      .label = backward ? "in the backward pass" : "",
      .help = {backward ? "pass the gradient on as it is: the backward of an all-reduce whose "
                          "result all ranks use alike is the identity"
                        : "leave the sum out, or take the average"}};
  if (backward && trace.ops[first.op].compound) {
    diagnostic.help = {"declare the gradient `Replicate()`"};
  }
  relate(diagnostic, location_of_op(trace, first.state.summed_at), "it is summed here already");
  return diagnostic;
}

void find_partial_escape(const Evidence& evidence, Findings& findings) {
  // One missing sum shows at every later use; the first tells it all.
  std::set<Location> sums;
  for (const Repeated& repeated : contradictions_of(
           evidence, {Kind::kPendingRead, Kind::kPendingNonlinear, Kind::kPendingDeclared})) {
    const Contradiction& first = repeated.first();
    if (first.trace->type_of(first.value).is_dtensor() ||
        sums.insert(location_of_op(*first.trace, first.state.summed_at)).second) {
      findings.push_back(of_pending(repeated, evidence));
    }
  }
  for (const Repeated& repeated : contradictions_of(evidence, {Kind::kFullTermSummed})) {
    findings.push_back(of_full_term(repeated));
  }
  for (const Repeated& repeated : contradictions_of(evidence, {Kind::kSummedAgain})) {
    findings.push_back(of_summed_again(repeated, evidence.sources()));
  }
}

}  // namespace

const Rule kPartialEscape{
    .name = "partial-escape",
    .severity = Severity::kWarning,
    .summary = "a pending sum is used as if it were the value, or a full value is summed again",
    .explanation = R"(A `Partial` DTensor, like the local result of a row-parallel layer, is one
term of a sum. `item()` and `to_local()` return that term without communicating, and a nonlinear
function of it is not a term of anything. The reverse mistake sums what every rank already holds
in full, such as a bias that is added before the all-reduce, which is then counted once for each
rank.

A rank's own loss, computed from plain tensors, may be read freely. A repeated sum is not
reported when it is divided by the number of ranks, before or after.)",
    .bad = R"py(
errors = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)])
print(errors.square().sum().item())
)py",
    .good = R"py(
errors = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)])
print(errors.square().sum().full_tensor().item())
)py",
    .is_silent_fault = true,
    .check = find_partial_escape,
};

}  // namespace shardlens::rules
