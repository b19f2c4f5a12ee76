#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/loss_flow.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/variance/operators.h"

namespace shardlens::rules {
namespace {

/// The means that one line takes in one step, on all ranks.
struct Means {
  std::set<double> counts;
  std::set<double> factors;  ///< By which they are multiplied before backward.
};

bool is_a_sum(const Call& call) {
  const variance::Operator known = variance::classify(call);
  return known.name == "sum" || (known.family == variance::Family::kLoss && !takes_a_mean(call));
}

/// What a loss function, a division by a tensor or one by a number has divided a sum by.
std::optional<double> count_of_mean(const Trace& trace, const ScaledLoss& loss,
                                    const std::map<Id, double>& counts) {
  const Op& op = trace.ops[loss.op];
  const Call& call = trace.calls[op.call];
  if (is_a_sum(call)) return 1 / loss.factor;
  const bool divides = variance::classify(call).family == variance::Family::kDivide;
  const auto found = counts.find(divides ? trace.inputs(op).back() : trace.outputs(op).front());
  return found == counts.end() ? std::nullopt : std::optional(found->second);
}

void find_unequal_token_counts(const Evidence& evidence, Findings& findings) {
  std::map<std::pair<Location, int>, Means> by_place;
  for (const Trace* trace : evidence.ranks()) {
    std::map<Id, double> counts;
    for (const Fact& fact : trace->facts) {
      const auto value =
          fact.kind == "count" ? fact.index("value", trace->values.size()) : std::nullopt;
      if (value) counts[*value] = fact.number("count");
    }
    for (const ScaledLoss& loss : scaled_losses(*trace)) {
      const Op& op = trace->ops[loss.op];
      const std::optional<double> count = count_of_mean(*trace, loss, counts);
      if (!count) continue;
      Means& means = by_place[{trace->location_of(op), trace->contexts[op.context].step}];
      means.counts.insert(*count);
      means.factors.insert(is_a_sum(trace->calls[op.call]) ? 1 : loss.factor);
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
    .is_silent_fault = true,
    .check = find_unequal_token_counts,
};

}  // namespace shardlens::rules
