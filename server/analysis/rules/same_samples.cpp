#include <utility>

#include <fmt/format.h>

#include "server/analysis/rules/rules.h"
#include "server/analysis/variance/explanation.h"
#include "server/analysis/wording.h"

namespace shardlens::rules {
namespace {

/// The loader that was started last before an op; null without one.
const Fact* loader_before(const Trace& trace, Id op) {
  const Fact* last = nullptr;
  for (const Fact& fact : trace.facts) {
    last = fact.kind == "loader" && fact.before <= op ? &fact : last;
  }
  return last;
}

void find_same_samples(const Evidence& evidence, Findings& findings) {
  for (const Repeated& repeated :
       contradictions_of(evidence, {Contradiction::Kind::kEqualGradientsReduced})) {
    const Trace& trace = *repeated.first().trace;
    const Fact* loader = loader_before(trace, repeated.first().op);
    if (loader == nullptr || !loader->flag("whole")) {
      continue;
    }
    Diagnostic diagnostic{
        .message =
            fmt::format("the data-parallel ranks of {} read the same samples", repeated.axes()),
        .location = trace.location_of_frame(loader->frame),
        .label = "this gives every rank the same batches",
        .notes = {"the ranks average equal gradients, so the batch is that of one rank"},
        .help = {loader->flag("iterable")
                     ? "have the dataset yield other samples on each data-parallel rank"
                     : "pass `sampler=DistributedSampler(dataset)` in place of `shuffle`, and call "
                       "its `set_epoch`"}};
    relate(diagnostic, repeated.location, "their gradients are averaged for this call");
    findings.push_back(std::move(diagnostic));
  }
}

}  // namespace

const Rule kSameSamples{
    .name = "same-samples",
    .severity = Severity::kWarning,
    .summary = "data-parallel ranks read the same samples",
    .explanation = R"(A `DataLoader` knows nothing of ranks. With one seed, as is usual so that
all ranks start from the same weights, it shuffles alike on each. DDP and FSDP then average copies of
one gradient: the loss falls, and all GPUs but one are wasted.

It is reported when the batches come from a loader with no distributed sampler, and every gradient
is provably the same on all ranks.)",
    .bad = R"py(
from torch.utils.data import DataLoader

model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8))
dataset = torch.randn(16, 8)
for batch in DataLoader(dataset, batch_size=4, shuffle=True):
    model(batch).sum().backward()
)py",
    .good = R"py(
from torch.utils.data import DataLoader, DistributedSampler

model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8))
dataset = torch.randn(16, 8)
for batch in DataLoader(dataset, batch_size=4, sampler=DistributedSampler(dataset)):
    model(batch).sum().backward()
)py",
    .is_silent_fault = true,
    .check = find_same_samples,
};

}  // namespace shardlens::rules
