#include <algorithm>
#include <optional>

#include <fmt/format.h>

#include "server/analysis/rules/rules.h"
#include "server/analysis/skips.h"
#include "server/analysis/variance/explanation.h"
#include "server/analysis/wording.h"
#include "server/trace/notation.h"

namespace shardlens::rules {
namespace {

/// The collective that a rank would leave out; kNone if there is none, or the ranks agree first.
Id collective_skipped(const Contradiction& decision, const Skip& skip) {
  const Trace& trace = *decision.trace;
  bool is_guarded = false;
  for (Id id = decision.op + 1; id < std::ssize(trace.ops); ++id) {
    const Op& op = trace.ops[id];
    // A backward op has the place of its forward op, and not that of `backward()`.
    if (trace.contexts[op.context].phase != Phase::kBackward) {
      is_guarded = trace.runs_within(op, {skip.file, skip.guarded});
    }
    const auto& collective = trace.calls[op.call].collective;
    if (!collective || collective->group == kNone) continue;
    const Group& group = trace.groups[collective->group];
    if (trace.contexts[op.context].phase != Phase::kBackward &&
        trace.runs_within(op, {skip.file, skip.deciding}))
      return kNone;
    const bool is_message =
        collective->kind == CollectiveKind::kSend || collective->kind == CollectiveKind::kRecv;
    if (is_guarded && !is_message && trace.contexts[op.context].phase != Phase::kSetup &&
        group.ranks.size() > 1 && spell_group(group) == decision.axis) {
      return id;
    }
  }
  return kNone;
}

void find_unshared_skip(const Evidence& evidence, Findings& findings) {
  Findings hangs;
  for (const Repeated& repeated :
       contradictions_of(evidence, {Contradiction::Kind::kDecidesAlone})) {
    const Contradiction& first = repeated.first();
    const std::optional<Skip> skip =
        skip_decided_by(*first.trace, first.trace->ops[first.op], evidence.sources());
    const Id left_out = skip ? collective_skipped(first, *skip) : kNone;
    if (!skip || left_out == kNone) continue;
    // Where a rank did skip, that is reported already.
    if (hangs.empty()) kCollectiveMismatch.check(evidence, hangs);
    if (!hangs.empty()) return;
    const Trace& trace = *first.trace;
    const CollectiveKind kind = trace.calls[trace.ops[left_out].call].collective->kind;
    Diagnostic diagnostic{
        .severity = Severity::kWarning,
        .message = fmt::format("each rank of {} decides by itself whether it skips a collective",
                               repeated.axes()),
        .location = {skip->file, skip->condition},
        .label = "this depends on " + spell_cause(first, evidence.sources()),
        .help = {"all-reduce the flag first, so that all ranks skip or none does"}};
    relate(diagnostic, location_of_op(trace, left_out),
           fmt::format("the others would wait in the {} here", spell(kind)));
    findings.push_back(std::move(diagnostic));
  }
}

}  // namespace

const Rule kUnsharedSkip{
    .name = "unshared-skip",
    .severity = Severity::kWarning,
    .summary = "a rank may skip a batch, and with it a collective, while the others go on",
    .explanation = R"(A guard against a bad batch, such as a loss that is not finite, looks at a
number that each rank has for itself. It does nothing for hours. Then one rank takes the `continue`,
and the others hang, or average their gradients with those of another step.

The same holds for an early `return`, and for an `if` around the backward pass or the update. It is
reported when all ranks go the same way in the simulated steps. If they do not,
`collective-mismatch` shows the hang.)",
    .bad = R"py(
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8))
for batch in torch.randn(2, 4, 2, 8)[dist.get_rank()]:
    loss = model(batch).square().mean()
    if not loss.isfinite():
        continue
    loss.backward()
)py",
    .good = R"py(
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8))
for batch in torch.randn(2, 4, 2, 8)[dist.get_rank()]:
    loss = model(batch).square().mean()
    finite = loss.isfinite().int()
    dist.all_reduce(finite, dist.ReduceOp.MIN)
    if not finite:
        continue
    loss.backward()
)py",
    .is_silent_fault = true,
    .check = find_unshared_skip,
};

}  // namespace shardlens::rules
