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

void find_recompute_mismatch(const Evidence& evidence, Findings& findings) {
  for (const Trace* trace : evidence.ranks()) {
    find_other_draws(*trace, findings);
  }
}

}  // namespace

const Rule kRecomputeMismatch{
    .name = "recompute-mismatch",
    .severity = Severity::kError,
    .summary = "a recomputation draws other random numbers than its forward pass",
    .explanation = R"(Activation checkpointing runs forward code again during backward, and takes
it that the results are the same. It restores the default generators for that, unless
`preserve_rng_state` is off. It does not know a `torch.Generator` of your own. With another dropout
mask the shapes still agree, so nothing raises, and the gradients are wrong.)",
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
