#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/loss_flow.h"
#include "server/analysis/rules/rules.h"

namespace shardlens::rules {
namespace {

/// The means that one line takes in one step, on all ranks.
struct Means {
  std::set<double> counts;
  std::set<double> factors;  ///< By which they are multiplied before backward.
};

void find_unequal_token_counts(const Evidence& evidence, Findings& findings) {
  std::map<std::pair<Location, int>, Means> by_place;
  for (const Trace* trace : evidence.ranks()) {
    const auto counts_targets = [](const Fact& fact) { return fact.kind == "counted_targets"; };
    if (std::ranges::none_of(trace->facts, counts_targets)) continue;
    for (const ScaledLoss& loss : scaled_losses(*trace)) {
      const Op& op = trace->ops[loss.op];
      for (const Fact& fact : trace->facts) {
        if (counts_targets(fact) && op.output_count > 0 &&
            fact.index("value", trace->values.size()) == trace->outputs(op)[0]) {
          Means& means = by_place[{trace->location_of(op), trace->contexts[op.context].step}];
          means.counts.insert(fact.number("count"));
          means.factors.insert(loss.factor);
        }
      }
    }
  }
  std::set<Location> seen;
  for (const auto& [place, means] : by_place) {
    if (means.counts.size() > 1 && means.factors.size() == 1 && seen.insert(place.first).second) {
      findings.push_back(
          {.severity = Severity::kNote,
           .message =
               fmt::format("means over {:.0f} to {:.0f} tokens get the same weight in a step",
                           *means.counts.begin(), *means.counts.rbegin()),
           .location = place.first,
           .label = "each rank or micro-batch divides by its own count",
           .help = {"take `reduction=\"sum\"`, and divide by the count of the whole step; where "
                    "DDP or FSDP averages, also multiply by the number of ranks"}});
    }
  }
}

}  // namespace

const Rule kUnequalTokenCounts{
    .name = "unequal-token-counts",
    .severity = Severity::kNote,
    .summary = "means over unequal numbers of tokens are averaged again",
    .explanation = R"(`cross_entropy` divides by the number of targets that it does not ignore.
With padding or masked prompts, that differs between ranks and micro-batches, and the average of their
means weighs a token of a short batch more than one of a long batch. The result then depends on the
number of GPUs. Many recipes accept this, so it is a note.)",
    .bad = R"py(
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8))
labels = torch.tensor([[1, 2, 3, 4], [5, -100, -100, -100]])[dist.get_rank()]
nn.functional.cross_entropy(model(torch.ones(4, 8)), labels).backward()
)py",
    .good = R"py(
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8))
labels = torch.tensor([[1, 2, 3, 4], [5, -100, -100, -100]])[dist.get_rank()]
count = (labels != -100).sum()
dist.all_reduce(count)
total = nn.functional.cross_entropy(model(torch.ones(4, 8)), labels, reduction="sum")
(total * dist.get_world_size() / count).backward()
)py",
    .check = find_unequal_token_counts,
};

}  // namespace shardlens::rules
