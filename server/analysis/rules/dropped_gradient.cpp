#include <algorithm>
#include <set>
#include <utility>

#include "server/analysis/evidence.h"
#include "server/analysis/loss_flow.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/sources.h"
#include "server/analysis/wording.h"

namespace shardlens::rules {
namespace {

/// Whether the script does nothing to make up for it, such as a backward of its own.
bool loses_a_gradient(const Trace& trace, const Fact& gather, const Sources& sources) {
  const Op& op = trace.ops[gather.op];
  const Call& call = trace.calls[op.call];
  if (!call.collective || call.collective->sends.empty() || call.writes.empty() ||
      call.collective->group == kNone) {
    return false;
  }
  const auto shares_storage_with = [&](int position) {
    return [&trace, storage = trace.values[trace.inputs(op)[position]].storage](Id value) {
      return trace.values[value].storage == storage;
    };
  };
  const auto is_sent = shares_storage_with(call.collective->sends.front());
  const auto is_received = shares_storage_with(call.writes.front());
  const auto puts_back = [&](const Op& later) {
    const std::string name = operator_name(trace.calls[later.call]);
    return (name == "cat" || name == "stack" || name == "copy_") &&
           std::ranges::any_of(trace.inputs(later), is_sent);
  };
  const bool is_put_back =
      std::ranges::any_of(trace.ops.begin() + gather.op, trace.ops.end(), puts_back);
  // A library gathers its weights' shards like that.
  const auto site = sources.call(trace.location_of(op));
  if (gather.flag("detached") &&
      (!site || !site->name.starts_with("all_gather") ||
       trace.contexts[op.context].phase != Phase::kForward ||
       (!is_put_back && std::ranges::any_of(trace.gradients, is_received, &Gradient::value)))) {
    return false;
  }
  const auto ranks = static_cast<double>(trace.groups[call.collective->group].ranks.size());
  return !is_put_back || std::ranges::count(scaled_losses(trace), ranks, &ScaledLoss::factor) == 0;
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
          loses_a_gradient(*trace, fact, evidence.sources()) && reaches_a_loss(*trace, fact.op)) {
        findings.push_back(
            {.severity = Severity::kNote,
             .message =
                 "the loss depends on this all_gather, but no gradient flows back through it",
             .location = trace->location_of(op),
             .help = {"use `torch.distributed.nn.functional.all_gather`; or gather `x.detach()` "
                      "under `no_grad`, if that is meant"}});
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

A gather of `x.detach()`, or one under `no_grad`, counts too; the two together say that it is meant.
There is no note if `x` is put back among the gathered tensors and the loss is multiplied by the
number of ranks, which gives DDP the whole gradient.)",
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
    .is_silent_fault = true,
    .check = find_dropped_gradient,
};

}  // namespace shardlens::rules
