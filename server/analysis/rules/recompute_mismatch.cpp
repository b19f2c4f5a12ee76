#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <string>
#include <utility>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/variance/operators.h"
#include "server/analysis/wording.h"

namespace shardlens::rules {
namespace {

void find_other_draws(const Trace& trace, Findings& findings) {
  std::set<Location> places;
  std::set<std::pair<Location, std::string>> draws;
  for (const Digest& digest : trace.digests) {
    if (!digest.of_random_state || digest.before == 0) {
      continue;
    }
    const Op& op = trace.ops[digest.before - 1];
    // On a GPU, DTensor draws from a generator of its own.
    if (op.parent != kNone || !variance::classify(trace.calls[op.call]).draws) {
      continue;
    }
    const Context& context = trace.contexts[op.context];
    const Location place = trace.location_of(op);
    if (!context.recompute) {
      places.insert(place);
      draws.emplace(place, digest.hash);
    } else if (places.contains(place) && !draws.contains({place, digest.hash})) {
      Diagnostic diagnostic{
          .severity = Severity::kError,
          .message =
              "activation checkpointing draws other random numbers here than the forward "
              "pass did",
          .location = place,
          .label = "the gradients belong to another mask than the loss",
          .help = {variance::find_argument(trace.calls[op.call], "generator") != nullptr
                       ? "`checkpoint` restores only the default generators: draw outside it, and "
                         "pass the result in"
                       : "pass `preserve_rng_state=True`, or draw outside the checkpoint"},
          .ranks = {trace.rank}};
      relate_callers(diagnostic, trace, context.frame);
      findings.push_back(std::move(diagnostic));
    }
  }
}

/// A function that is recomputed reads Python's variables as they are by then.
void find_other_numbers(const Trace& trace, Findings& findings) {
  struct Counts {
    int forward = 0, again = 0;
    Id op = kNone;
  };
  if (std::ranges::none_of(trace.contexts, &Context::recompute)) return;
  std::vector<bool> takes_a_number;
  for (const Call& call : trace.calls) {
    const variance::Operator known = variance::classify(call);
    takes_a_number.push_back(known.factor || known.adds_constant);
  }
  std::map<std::pair<Id, std::string_view>, std::map<Id, Counts>> by_place;
  for (Id id = 0; id < std::ssize(trace.ops); ++id) {
    const Op& op = trace.ops[id];
    const Context& context = trace.contexts[op.context];
    if (takes_a_number[op.call] && op.parent == kNone && context.frame != kNone &&
        (context.recompute || context.phase == Phase::kForward)) {
      Counts& counts =
          by_place[{trace.frames[context.frame].range, trace.calls[op.call].name}][op.call];
      ++(context.recompute ? counts.again : counts.forward);
      counts.op = id;
    }
  }
  for (const auto& [place, calls] : by_place) {
    const auto counts = std::views::values(calls);
    const auto surplus =
        std::ranges::find_if(counts, [](const Counts& each) { return each.again > each.forward; });
    const auto is_left = [](const Counts& each) { return each.again < each.forward; };
    if (surplus == counts.end() || std::ranges::none_of(counts, is_left)) continue;
    findings.push_back(
        {.severity = Severity::kError,
         .message =
             "activation checkpointing computes with another number here than the forward pass did",
         .location = trace.location_of(trace.ops[(*surplus).op]),
         .label = "a variable has changed by the time of backward",
         .help = {"pass it to the checkpointed function as an argument"},
         .ranks = {trace.rank}});
  }
}

void find_recompute_mismatch(const Evidence& evidence, Findings& findings) {
  for (const Trace* trace : evidence.ranks()) {
    find_other_draws(*trace, findings);
    find_other_numbers(*trace, findings);
  }
}

}  // namespace

const Rule kRecomputeMismatch{
    .name = "recompute-mismatch",
    .severity = Severity::kError,
    .summary = "a recomputation draws or uses other numbers than its forward pass",
    .explanation = R"(Activation checkpointing runs forward code again during backward, and takes
it that the results are the same. It restores the default generators for that, unless
`preserve_rng_state` is off. It does not know a `torch.Generator` of your own. With another dropout
mask the shapes still agree, so nothing raises, and the gradients are wrong. The same
holds for a closure that reads a loop's variable, which has moved on by then.)",
    .bad = R"py(
from torch.utils.checkpoint import checkpoint

x = torch.ones(4, 8, requires_grad=True)
checkpoint(nn.Dropout(0.5), x, use_reentrant=False, preserve_rng_state=False).sum().backward()
)py",
    .good = R"py(
from torch.utils.checkpoint import checkpoint

x = torch.ones(4, 8, requires_grad=True)
checkpoint(nn.Dropout(0.5), x, use_reentrant=False).sum().backward()
)py",
    .is_silent_fault = true,
    .check = find_recompute_mismatch,
};

}  // namespace shardlens::rules
