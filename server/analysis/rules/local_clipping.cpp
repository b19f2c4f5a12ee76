#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/sources.h"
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
      if (shards.empty() ||
          trace.groups[*group].ranks.size() < trace.groups[*shards.begin()].ranks.size()) {
        shards = {*group};
      }
    }
    const bool is_stage = std::ranges::any_of(
        trace.regions, [](const Region& region) { return region.name.starts_with("stage="); });
    for (const Call& call : trace.calls) {
      if (is_stage && call.collective && call.collective->kind == CollectiveKind::kSend) {
        stages.insert(call.collective->peer);
      }
    }
  }

  std::set<Id> flattened_modules;
  std::set<Id> shards;   ///< The group of FSDP1, if there is one.
  std::set<int> stages;  ///< The neighbours in a pipeline.
};

/// A gradient, or a copy or the squares of gradients.
struct Measured {
  Id gradient = kNone;  ///< The storage of the first.
  std::set<Id> shards;  ///< The groups whose ranks hold parts of it.
  bool is_squared = false;
};

/// What is computed from the norms of gradients.
struct Norm {
  Id op = kNone;
  Id gradient = kNone;
  std::set<Id> shards;
  bool of_several = false;
  std::set<Id> reached;  ///< The groups of the collectives that it has been through.
};

/// Follows norms from the gradients until they scale them.
class NormFlow {
 public:
  NormFlow(const Trace& trace, const Sources& sources)
      : trace_(trace), sources_(sources), others_(trace) {
    for (const Role& role : trace.roles) {
      if (role.kind != Role::Kind::kGradient) continue;
      Measured& gradient = measured_[storage_of(role.value)];
      gradient.gradient = storage_of(role.value);
      const TensorType& type = trace.type_of(role.value);
      if (!type.is_dtensor() &&
          (role.name.ends_with("_flat_param") || others_.flattened_modules.contains(role.module))) {
        gradient.shards = others_.shards;
      }
      for (std::size_t axis = 0; axis < type.placements.size(); ++axis) {
        const std::vector<Id>& groups = trace.meshes[type.mesh].groups;
        if (type.placements[axis].kind == Placement::Kind::kShard && axis < groups.size()) {
          gradient.shards.insert(groups[axis]);
        }
      }
    }
  }

  void follow(Id id, Findings& findings) {
    const Op& op = trace_.ops[id];
    const Call& call = trace_.calls[op.call];
    const auto inputs = trace_.inputs(op);
    const std::string name = operator_name(call);
    std::vector<Id> targets(trace_.outputs(op).begin(), trace_.outputs(op).end());
    for (const int position : call.writes) targets.push_back(inputs[position]);
    if (call.collective) read_.clear();
    measure(id, name, targets);
    Norm norm = joined(inputs, !name.starts_with("_foreach_"));
    const auto is_gradient = [&](Id value) {
      const auto found = measured_.find(storage_of(value));
      return found != measured_.end() && found->second.gradient == found->first;
    };
    const bool scales =
        (name.find("mul") != std::string::npos || name.find("div") != std::string::npos) &&
        std::ranges::any_of(inputs, is_gradient);
    for (const auto& [read, of] : read_) {
      if (scales && norm.op == kNone && sources_.flows_to(read, trace_.location_of(op))) norm = of;
    }
    if (norm.op == kNone) return;
    if (call.kind == Call::Kind::kRead) read_[trace_.location_of(op)] = norm;
    if (call.collective && call.collective->group != kNone) {
      norm.reached.insert(call.collective->group);
    }
    if (scales || std::ranges::any_of(targets, is_gradient)) return judge(norm, id, findings);
    for (const Id target : targets) norms_[storage_of(target)] = norm;
  }

 private:
  [[nodiscard]] Id storage_of(Id value) const { return trace_.values[value].storage; }

  /// Notes what the op makes of gradients: a norm, a copy, squares, or a rank's part of their sum.
  void measure(Id id, const std::string& name, const std::vector<Id>& targets) {
    const Op& op = trace_.ops[id];
    const Call& call = trace_.calls[op.call];
    const auto inputs = trace_.inputs(op);
    if (call.collective && call.collective->kind == CollectiveKind::kReduceScatter &&
        call.collective->group != kNone && op.parent == kNone) {
      for (const Id part : targets) {
        measured_[storage_of(part)] = {storage_of(part), {call.collective->group}};
      }
    }
    const bool squares = name == "pow" || name == "square" ||
                         (inputs.size() == 2 && storage_of(inputs[0]) == storage_of(inputs[1]));
    for (std::size_t index = 0; index < std::min<std::size_t>(inputs.size(), op.output_count);
         ++index) {
      const auto found = measured_.find(storage_of(inputs[index]));
      if (found == measured_.end() || !call.writes.empty()) continue;
      Measured source = found->second;
      // DTensor completes its own norms.
      if (op.parent != kNone) source.shards.clear();
      const Id result = storage_of(trace_.outputs(op)[index]);
      if (name == "linalg_vector_norm" || name == "_foreach_norm" || name == "norm" ||
          (name == "dot" && squares) || (name == "sum" && source.is_squared)) {
        norms_[result] = {id, source.gradient, std::move(source.shards)};
      } else if (squares || name == "_to_copy" || name == "cat") {
        source.is_squared = source.is_squared || squares;
        measured_.try_emplace(result, std::move(source));
      }
    }
  }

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
      all.shards.insert(one.shards.begin(), one.shards.end());
      all.of_several = all.of_several || one.of_several || (mixes && one.gradient != all.gradient);
      all.reached.insert(one.reached.begin(), one.reached.end());
    }
    return all;
  }

  void judge(const Norm& norm, Id scaling, Findings& findings) const {
    const auto is_missed = [&](int rank) {
      return rank != trace_.rank && std::ranges::none_of(norm.reached, [&](Id group) {
               return std::ranges::count(trace_.groups[group].ranks, rank) > 0;
             });
    };
    const bool misses_shards = std::ranges::any_of(norm.shards, [&](Id group) {
      const std::vector<int>& ranks = trace_.groups[group].ranks;
      return !norm.reached.contains(group) && !ranks.empty() &&
             (is_missed(ranks.front()) || is_missed(ranks.back()));
    });
    const bool misses_stages = norm.of_several && std::ranges::any_of(others_.stages, is_missed);
    if (!misses_shards && !misses_stages) {
      return;
    }
    Diagnostic diagnostic{
        .message = fmt::format("the gradients are scaled by the norm of one {}, as if it were the "
                               "whole model's",
                               misses_shards ? "rank's shards" : "pipeline stage"),
        .location = trace_.location_of(trace_.ops[norm.op]),
        .label = "each rank gets another norm, and all are too small",
        .help =
            {misses_shards
                 ? (others_.shards.empty()
                        ? "all-reduce the square of the norm over the ranks that hold the shards"
                        : "call the FSDP module's own `clip_grad_norm_`")
                 : "take `get_total_norm`, all-reduce its square over the stages, "
                   "and pass the total to `clip_grads_with_norm_`"},
        .ranks = {trace_.rank}};
    relate(diagnostic, trace_.location_of(trace_.ops[scaling]), "it scales the gradients here");
    findings.push_back(std::move(diagnostic));
  }

  const Trace& trace_;
  const Sources& sources_;
  const OtherParts others_;
  std::map<Id, Measured> measured_;  ///< By storage.
  std::map<Id, Norm> norms_;         ///< By storage.
  std::map<Location, Norm> read_;    ///< What Python has read since the last collective.
};

void find_local_clipping(const Evidence& evidence, Findings& findings) {
  for (const Trace* trace : evidence.ranks()) {
    NormFlow flow(*trace, evidence.sources());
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

The gradients of `fully_shard` are DTensors, whose norm is that of the whole. That of their
`to_local()` is not, nor that of a rank's part of a hand-written reduce-scatter.)",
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
