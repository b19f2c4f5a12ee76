#include <algorithm>
#include <set>
#include <utility>

#include "server/analysis/evidence.h"
#include "server/analysis/loss_flow.h"
#include "server/analysis/rules/rules.h"

namespace shardlens::rules {
namespace {

/// Whether a gather sends a `detach()` of what is being trained, and the tensor with the gradient
/// is not put back among the gathered ones.
bool detaches_for_good(const Trace& trace, Id gather) {
  const Op& op = trace.ops[gather];
  const Call& call = trace.calls[op.call];
  if (!call.collective || call.collective->sends.empty()) return false;
  const auto storage_of = [&](Id value) { return trace.values[value].storage; };
  const Id sent = storage_of(trace.inputs(op)[call.collective->sends.front()]);
  const auto is_sent = [&](Id value) { return storage_of(value) == sent; };
  const auto puts_back = [&](const Op& later) {
    const std::string& name = trace.calls[later.call].name;
    return (name == "aten.cat.default" || name == "aten.stack.default" ||
            name == "aten.copy_.default") &&
           std::ranges::any_of(trace.inputs(later), is_sent);
  };
  return trace.contexts[op.context].phase == Phase::kForward &&
         std::ranges::any_of(trace.gradients, is_sent, &Gradient::value) &&
         std::ranges::none_of(trace.ops.begin() + gather, trace.ops.end(), puts_back);
}

void find_dropped_gradient(const Evidence& evidence, Findings& findings) {
  std::set<Location> seen;
  for (const Trace* trace : evidence.ranks()) {
    for (const Fact& fact : trace->facts) {
      if (fact.kind != "gradient_dropped" || fact.op == kNone) {
        continue;
      }
      const Op& op = trace->ops[fact.op];
      if (trace->contexts[op.context].agent.empty() && seen.insert(trace->location_of(op)).second &&
          (!fact.flag("detached") || detaches_for_good(*trace, fact.op)) &&
          reaches_a_loss(*trace, fact.op)) {
        findings.push_back(
            {.severity = Severity::kNote,
             .message =
                 "the loss depends on this all_gather, but no gradient flows back through it",
             .location = trace->location_of(op),
             .help = {
                 "use `torch.distributed.nn.functional.all_gather`; or gather under `no_grad`, "
                 "if that is meant"}});
      }
    }
  }
}

}  // namespace

const Rule kDroppedGradient{
    .name = "dropped-gradient",
    .severity = Severity::kNote,
    .summary = "a gather that feeds the loss carries no gradient",
    .explanation = R"(`dist.all_gather` fills tensors that autograd knows nothing of. In a
contrastive loss, the other ranks' features then act as constants, and each rank learns less than one
device would from the whole batch. Some recipes mean this, so it is a note.

A gather of `x.detach()` counts too, unless `x` itself is then put among the gathered tensors.)",
    .bad = R"py(
features = nn.Linear(8, 8)(torch.ones(4, 8) * dist.get_rank())
parts = [torch.empty_like(features) for _ in range(2)]
dist.all_gather(parts, features)
(features @ torch.cat(parts).T).sum().backward()
)py",
    .good = R"py(
from torch.distributed.nn.functional import all_gather

features = nn.Linear(8, 8)(torch.ones(4, 8) * dist.get_rank())
parts = all_gather(features)
(features @ torch.cat(parts).T).sum().backward()
)py",
    .check = find_dropped_gradient,
};

}  // namespace shardlens::rules
