#include <map>
#include <string>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/loss_flow.h"
#include "server/analysis/overlapping_samples.h"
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

/// Whether the line of an op that reads a number goes on to take a part of a tensor.
bool cuts_samples(const Trace& trace, Id read, Id end) {
  const int line = trace.location_of(trace.ops[read]).range.begin.line;
  for (Id id = read + 1; id < end && trace.location_of(trace.ops[id]).range.begin.line == line;
       ++id) {
    const std::string name = operator_name(trace.calls[trace.ops[id].call]);
    if ((name == "slice" || name == "select" || name == "lift_fresh") && reaches_a_loss(trace, id))
      return true;
  }
  return false;
}

/// The first op that samples from a dataset at random, or by indices, outside the model.
Id sampling_before(const Trace& trace, Id end) {
  std::map<Id, Id> draws;
  for (Id id = 0; id < end; ++id) {
    const Op& op = trace.ops[id];
    const Call& call = trace.calls[op.call];
    const auto inputs = trace.inputs(op);
    if (op.parent != kNone || op.failed || trace.contexts[op.context].module != kNone) continue;
    const std::string name = operator_name(call);
    if (name == "randint" || name == "randperm") {
      draws[trace.values[trace.outputs(op)[0]].storage] = id;
    }
    const bool picks = (name == "index" || name == "index_select") && inputs.size() == 2 &&
                       trace.type_of(inputs[1]).dtype == "i64" &&
                       trace.type_of(inputs[1]).elements() < trace.type_of(inputs[0]).shape.at(0);
    if (!picks && (call.kind != Call::Kind::kRead || inputs.empty())) continue;
    const auto draw = draws.find(trace.values[inputs.back()].storage);
    const bool is_a_list = draw != draws.end() &&
                           trace.type_of(trace.outputs(trace.ops[draw->second])[0]).elements() > 1;
    if (picks ? reaches_a_loss(trace, id) : is_a_list && cuts_samples(trace, id, end)) {
      return draw != draws.end() ? draw->second : id;
    }
  }
  return kNone;
}

Diagnostic of_overlap(const Overlap& overlap) {
  const bool by_seeds = overlap.samples == 0;
  return {.severity = Severity::kWarning,
          .message = fmt::format("the data-parallel ranks {} and {} read some of the same samples",
                                 overlap.trace->rank, overlap.other_rank),
          .location = overlap.trace->location_of_frame(overlap.fact->frame),
          .label = by_seeds ? "its `DistributedSampler` has another seed on each rank"
                            : fmt::format("{} of the {} samples in this batch are also the other's",
                                          overlap.shared, overlap.samples),
          .help = {by_seeds
                       ? "give the sampler one seed on all ranks: each takes its share of one order"
                       : "give each rank a slice of its own, as in `data[rank::world_size]`"}};
}

void find_same_samples(const Evidence& evidence, Findings& findings) {
  if (evidence.all_ranks_ended()) {
    if (const auto overlap = find_overlap(evidence.ranks()))
      findings.push_back(of_overlap(*overlap));
  }
  for (const Repeated& repeated :
       contradictions_of(evidence, {Contradiction::Kind::kEqualGradientsReduced})) {
    const Trace& trace = *repeated.first().trace;
    const Fact* loader = loader_before(trace, repeated.first().op);
    const Id sampling = loader == nullptr ? sampling_before(trace, repeated.first().op) : kNone;
    if (loader == nullptr ? sampling == kNone : !loader->flag("whole")) {
      continue;
    }
    Diagnostic diagnostic{
        .message =
            fmt::format("the data-parallel ranks of {} read the same samples", repeated.axes()),
        .location = loader == nullptr ? location_of_op(trace, sampling)
                                      : trace.location_of_frame(loader->frame),
        .label = "this gives every rank the same batches",
        .notes = {"the ranks average equal gradients, so the batch is that of one rank"},
        .help = {"choose the samples with another seed on each data-parallel rank"}};
    if (loader != nullptr) {
      diagnostic.help = {
          loader->flag("iterable")
              ? "have the dataset yield other samples on each data-parallel rank"
              : "pass `sampler=DistributedSampler(dataset)` in place of `shuffle`, and call "
                "its `set_epoch`"};
    }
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

It is reported when the batches come from a loader with no distributed sampler, or are picked by
indices, and every gradient is provably the same on all ranks. It is also reported when half of
a batch or more is in another rank's, and when a `DistributedSampler` shuffles with a seed for each rank.)",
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
