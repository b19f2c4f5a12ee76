#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/wording.h"

namespace shardlens::rules {
namespace {

/// The ranks that hold the other parts of a rank's plain gradients.
struct OtherParts {
  explicit OtherParts(const Trace& trace) {
    for (const Fact& fact : trace.facts) {
      const auto group = fact.index("group", trace.groups.size());
      const auto module = fact.index("module", trace.modules.size());
      if (fact.kind != "flat_parameter" || !group || !module) {
        continue;
      }
      flattened_modules.insert(*module);
      const std::vector<int>& ranks = trace.groups[*group].ranks;
      if (shards.empty() || ranks.size() < shards.size()) {
        shards = {ranks.begin(), ranks.end()};
      }
    }
    shards.erase(trace.rank);
    const bool is_stage = std::ranges::any_of(
        trace.regions, [](const Region& region) { return region.name.starts_with("stage="); });
    for (const Call& call : trace.calls) {
      if (is_stage && call.collective && call.collective->kind == CollectiveKind::kSend) {
        stages.insert(call.collective->peer);
      }
    }
  }

  std::set<Id> flattened_modules;
  std::set<int> shards;  ///< Of FSDP1.
  std::set<int> stages;  ///< The neighbours in a pipeline.
};

/// What is computed from the norms of gradients.
struct Norm {
  Id op = kNone;
  Id gradient = kNone;  ///< The storage of the first.
  bool of_flat_shard = false;
  bool of_several = false;
  std::set<int> reached;  ///< The ranks of the collectives that it has been through.
};

/// Follows norms from the gradients until they scale them.
class NormFlow {
 public:
  NormFlow(const Trace& trace, const OtherParts& others) : trace_(trace), others_(others) {
    for (const Role& role : trace.roles) {
      if (role.kind == Role::Kind::kGradient) {
        gradients_[storage_of(role.value)] |=
            !trace.type_of(role.value).is_dtensor() &&
            (role.name.ends_with("_flat_param") || others.flattened_modules.contains(role.module));
      }
    }
  }

  void follow(Id id, Findings& findings) {
    const Op& op = trace_.ops[id];
    const Call& call = trace_.calls[op.call];
    const auto inputs = trace_.inputs(op);
    const std::string name = operator_name(call);
    if (name == "linalg_vector_norm" || name == "_foreach_norm" || name == "norm") {
      for (std::size_t index = 0; index < std::min<std::size_t>(inputs.size(), op.output_count);
           ++index) {
        if (const auto found = gradients_.find(storage_of(inputs[index]));
            found != gradients_.end()) {
          norms_[storage_of(trace_.outputs(op)[index])] = {id, found->first, found->second};
        }
      }
    }
    Norm norm = joined(inputs, !name.starts_with("_foreach_"));
    if (norm.op == kNone) {
      return;
    }
    if (call.collective && call.collective->group != kNone) {
      const std::vector<int>& ranks = trace_.groups[call.collective->group].ranks;
      norm.reached.insert(ranks.begin(), ranks.end());
    }
    std::vector<Id> targets(trace_.outputs(op).begin(), trace_.outputs(op).end());
    for (const int position : call.writes) {
      targets.push_back(inputs[position]);
    }
    for (const Id target : targets) {
      if (gradients_.contains(storage_of(target))) {
        return judge(norm, id, findings);
      }
      norms_[storage_of(target)] = norm;
    }
  }

 private:
  [[nodiscard]] Id storage_of(Id value) const { return trace_.values[value].storage; }

  [[nodiscard]] Norm joined(std::span<const Id> inputs, bool mixes) const {
    Norm all;
    for (const Id input : inputs) {
      const auto found = norms_.find(storage_of(input));
      if (found == norms_.end()) {
        continue;
      }
      const Norm& one = found->second;
      if (all.op == kNone) {
        all = one;
      }
      all.of_flat_shard = all.of_flat_shard || one.of_flat_shard;
      all.of_several = all.of_several || one.of_several || (mixes && one.gradient != all.gradient);
      all.reached.insert(one.reached.begin(), one.reached.end());
    }
    return all;
  }

  void judge(const Norm& norm, Id scaling, Findings& findings) const {
    const bool misses_shards =
        norm.of_flat_shard && !std::ranges::includes(norm.reached, others_.shards);
    const bool misses_stages =
        norm.of_several && !std::ranges::includes(norm.reached, others_.stages);
    if (!misses_shards && !misses_stages) {
      return;
    }
    Diagnostic diagnostic{
        .message = fmt::format("the gradients are scaled by the norm of one {}, as if it were the "
                               "whole model's",
                               misses_shards ? "rank's shards" : "pipeline stage"),
        .location = trace_.location_of(trace_.ops[norm.op]),
        .label = "each rank gets another norm, and all are too small",
        .help = {misses_shards ? "call the FSDP module's own `clip_grad_norm_`"
                               : "take `get_total_norm`, all-reduce its square over the stages, "
                                 "and pass the total to `clip_grads_with_norm_`"},
        .ranks = {trace_.rank}};
    relate(diagnostic, trace_.location_of(trace_.ops[scaling]), "it scales the gradients here");
    findings.push_back(std::move(diagnostic));
  }

  const Trace& trace_;
  const OtherParts& others_;
  std::map<Id, bool> gradients_;  ///< By storage, whether it is a shard of FSDP1.
  std::map<Id, Norm> norms_;      ///< By storage.
};

void find_local_clipping(const Evidence& evidence, Findings& findings) {
  for (const Trace* trace : evidence.ranks()) {
    const OtherParts others(*trace);
    if (others.shards.empty() && others.stages.empty()) {
      continue;
    }
    NormFlow flow(*trace, others);
    for (Id id = 0; id < std::ssize(trace->ops); ++id) {
      const Op& op = trace->ops[id];
      if (!op.compound && !op.failed && trace->contexts[op.context].phase == Phase::kOptimizer) {
        flow.follow(id, findings);
      }
    }
  }
}

}  // namespace

const Rule kLocalClipping{
    .name = "local-clipping",
    .severity = Severity::kWarning,
    .summary = "gradients are clipped by the norm of one rank's part of the model",
    .explanation = R"(`clip_grad_norm_` takes the norm of the tensors that it is given. Under
`FullyShardedDataParallel` those are one rank's shards, and in a pipeline one stage's layers. Each
rank then clips by another factor, and less than one device would. The direction of the update
changes, and so does its dependence on the number of GPUs.

`fully_shard` needs no care: its gradients are DTensors, whose norm is that of the whole.)",
    .bad = R"py(
from torch.distributed.fsdp import FullyShardedDataParallel

model = FullyShardedDataParallel(nn.Linear(8, 8), device_id=torch.device("cpu"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.ones(4, 8) * dist.get_rank()).sum().backward()
nn.utils.clip_grad_norm_(model.parameters(), 1.0)
optimizer.step()
)py",
    .good = R"py(
from torch.distributed.fsdp import FullyShardedDataParallel

model = FullyShardedDataParallel(nn.Linear(8, 8), device_id=torch.device("cpu"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.ones(4, 8) * dist.get_rank()).sum().backward()
model.clip_grad_norm_(1.0)
optimizer.step()
)py",
    .is_silent_fault = true,
    .check = find_local_clipping,
};

}  // namespace shardlens::rules
