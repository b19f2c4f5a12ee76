#include "server/analysis/estimate/batch.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <vector>

#include "server/analysis/estimate/layout.h"
#include "server/analysis/memory.h"

namespace shardlens::estimate {
namespace {

/// What a step does on one group.
struct GroupUse {
  bool exchanges_activations = false;  ///< As tensor parallelism does, on the same samples.
  bool splits_sequences = false;
  bool has_own_data = false;  ///< FSDP, DDP or a mixture of experts uses it.
  double reduced = 0;         ///< Elements, after the forward pass.
};

/// The first group with the ranks of `group`. Two meshes can each have a group for the same axis.
Id axis_of(const Trace& trace, Id group) {
  if (group == kNone) return kNone;
  const auto first = std::ranges::find(trace.groups, trace.groups[group].ranks, &Group::ranks);
  return static_cast<Id>(first - trace.groups.begin());
}

/// `input` is the number of elements that a model's call gets. Less than that is a statistic.
std::map<Id, GroupUse> uses_of_groups(const Step& step, double input) {
  const Trace& trace = step.trace;
  const std::vector<MemoryPart> parts = classify_storages(trace);
  std::map<Id, GroupUse> uses;
  for (Id op = step.first; op < step.end; ++op) {
    const auto& collective = trace.calls[trace.ops[op].call].collective;
    if (!collective || collective->group == kNone || collective->sends.empty()) continue;
    const Context& context = step.context_of(op);
    const auto inputs = trace.inputs(trace.ops[op]);
    double elements = 0;
    for (const int sent : collective->sends) elements += elements_of(trace.type_of(inputs[sent]));
    const Id storage = trace.values[inputs[collective->sends.front()]].storage;
    const bool reduces = collective->kind == CollectiveKind::kAllReduce ||
                         collective->kind == CollectiveKind::kReduceScatter;
    GroupUse& use = uses[axis_of(trace, collective->group)];
    if (context.agent == "context_parallel") {
      use.splits_sequences = true;
    } else if (!context.agent.empty() || collective->kind == CollectiveKind::kAllToAll) {
      use.has_own_data = true;
    } else if (context.phase != Phase::kForward) {
      use.reduced += reduces ? elements : 0;
    } else if (reduces || collective->kind == CollectiveKind::kAllGather) {
      const bool is_weight = storage != kNone && parts[storage] == &MemoryUse::parameters;
      use.exchanges_activations |= context.module != kNone && !is_weight && elements >= input;
    }
  }
  return uses;
}

double gradient_elements(const Step& step) {
  std::map<std::pair<Id, std::string_view>, double> by_parameter;
  for (const Role& role : step.trace.roles) {
    if (role.kind != Role::Kind::kGradient) continue;
    const Id local = step.trace.values[role.value].local;
    by_parameter[{role.module, role.name}] =
        elements_of(step.trace.type_of(local == kNone ? role.value : local));
  }
  double elements = 0;
  for (const auto& [parameter, count] : by_parameter) elements += count;
  return elements;
}

/// Ranks whose gradients are summed have other data, unless they share their activations too.
/// Groups that have only this rank in common are different axes, and multiply.
double count_replicas(const Step& step, const std::map<Id, GroupUse>& uses) {
  const double gradients = gradient_elements(step);
  std::vector<const Group*> groups;
  for (const auto& [group, use] : uses) {
    const bool sums_gradients = use.reduced > 0 && 2 * use.reduced >= gradients;
    if (!use.exchanges_activations && (use.has_own_data || sums_gradients)) {
      groups.push_back(&step.trace.groups[group]);
    }
  }
  std::ranges::stable_sort(groups, std::greater{},
                           [](const Group* group) { return group->ranks.size(); });
  std::set<int> covered;
  double replicas = 1;
  for (const Group* group : groups) {
    const auto is_covered = [&](int rank) { return covered.contains(rank); };
    if (std::ranges::count_if(group->ranks, is_covered) > 1) continue;
    covered.insert(group->ranks.begin(), group->ranks.end());
    replicas *= static_cast<double>(group->ranks.size());
  }
  return std::min<double>(replicas, step.trace.world_size);
}

/// The first input of the first module that the step calls. One that is used again has no new role.
const Role* model_input(const Step& step) {
  const Role* input = nullptr;
  for (const Role& role : step.trace.roles) {
    if (role.kind != Role::Kind::kInput || step.trace.type_of(role.value).shape.empty()) continue;
    if (role.before >= step.first && role.before < step.end) return &role;
    if (input == nullptr && role.before < step.first) input = &role;
  }
  return input;
}

int count_calls(const Step& step, Id module) {
  std::set<Id> starts;
  std::set<Id> ends;
  for (const Role& role : step.trace.roles) {
    if (role.module != module || role.before < step.first || role.before > step.end) continue;
    if (role.kind == Role::Kind::kInput && role.before < step.end && step.repeats(role.before)) {
      starts.insert(role.before);
    }
    if (role.kind == Role::Kind::kOutput && role.before > step.first &&
        step.repeats(role.before - 1)) {
      ends.insert(role.before);
    }
  }
  return static_cast<int>(std::max({starts.size(), ends.size(), std::size_t{1}}));
}

}  // namespace

GlobalBatch global_batch(const Step& step) {
  const Trace& trace = step.trace;
  const Role* input = model_input(step);
  if (input == nullptr) return {};
  const TensorType& type = trace.type_of(input->value);
  const std::map<Id, GroupUse> uses = uses_of_groups(step, elements_of(type));
  double copies = count_calls(step, input->module) * count_replicas(step, uses);
  // The shape of a DTensor is already that of the batch of all ranks that shard it.
  for (std::size_t axis = 0; axis < type.placements.size(); ++axis) {
    const Mesh& mesh = trace.meshes[type.mesh];
    const auto use =
        axis < mesh.groups.size() ? uses.find(axis_of(trace, mesh.groups[axis])) : uses.end();
    if (type.placements[axis].kind == Placement::Kind::kShard && use != uses.end() &&
        !use->second.exchanges_activations) {
      copies = std::max(1.0, copies / mesh.shape[axis]);
    }
  }
  GlobalBatch batch{.samples = copies * static_cast<double>(type.shape.front())};
  if (type.shape.size() == 2 && type.dtype.starts_with('i')) {
    batch.tokens = copies * elements_of(type);
  }
  for (const auto& [group, use] : uses) {
    if (use.splits_sequences)
      batch.samples /= static_cast<double>(trace.groups[group].ranks.size());
  }
  return batch;
}

}  // namespace shardlens::estimate
