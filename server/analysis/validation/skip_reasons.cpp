#include "server/analysis/validation/skip_reasons.h"

#include <algorithm>
#include <cmath>
#include <set>

#include <fmt/format.h>

#include "server/analysis/validation/operators.h"

namespace shardlens::validation {
namespace {

/// A logged metric is this small; an activation is not.
constexpr std::int64_t kMetricElements = 8;

bool is_close(double one, double other, double share) {
  return std::abs(one - other) <= share * std::max(std::abs(one), std::abs(other));
}

template <typename Test>
bool any_node(const std::set<Id>& nodes, Test test) {
  return std::ranges::any_of(nodes, test);
}

bool reorders(const Node& node) {
  return node.is(CollectiveKind::kGather) || node.is(CollectiveKind::kAllGather) ||
         (node.call != nullptr && !node.on_dtensors && has_trait(*node.call, Trait::kReorders));
}

/// Fused weights are interleaved before they are sharded, which suits only the sharded model.
std::string rearranged_parameter(const Dataflow& rank, const TopLevelModule& module) {
  if (module.calls.empty()) return "";
  // Drawn or loaded numbers, rather than a table that is being computed.
  const auto brings_weights = [&rank](Id node) { return !rank[node].digest.empty(); };
  for (const auto& [name, moment] : module.calls.front().members) {
    const Piece member = rank.piece(moment);
    if (member.sharding == nullptr) continue;
    for (const Id node : rank.ancestors(member.origins)) {
      if (reorders(rank[node]) && rank.context(node).agent.empty() && !rank[node].parallelizing &&
          any_node(rank.ancestors({node}), brings_weights)) {
        return fmt::format("`{}` was rearranged for the mesh at {}", name, rank.place(node).line());
      }
    }
  }
  return "";
}

/// Whether the ranks differ in the ops that they run, or in those ops' arguments.
bool takes_its_own_way(const Alignment& alignment, Id node) {
  if (!alignment.first().context(node).agent.empty()) return false;
  const std::vector<const Node*> nodes = alignment.nodes_on_ranks(node);
  if (nodes.empty()) return true;
  const auto is_alike = [&](const Node* other) { return other->has_arguments_of(*nodes.front()); };
  return nodes.front()->collective() == nullptr && !std::ranges::all_of(nodes, is_alike);
}

bool has_digest_everywhere(const Alignment& alignment, Id node, const std::string& digest) {
  return std::ranges::all_of(alignment.nodes_on_ranks(node),
                             [&](const Node* own) { return own->digest == digest; });
}

bool brings_other_data(const Alignment& alignment, Id id) {
  const Node& node = alignment.first()[id];
  if (!alignment.on_ranks.contains(id)) return false;
  const Node* theirs = alignment.counterpart(id);
  if (theirs == nullptr) return !node.digest.empty();
  if (!has_digest_everywhere(alignment, id, theirs->digest)) return true;
  if (node.inputs.empty() && !has_trait(*node.call, Trait::kUninitialized) &&
      !node.has_arguments_of(*theirs)) {
    return true;
  }
  for (std::size_t i = 0; i < std::min(node.outputs.size(), theirs->outputs.size()); ++i) {
    const Piece& ours = node.outputs[i];
    const TensorType& other = *theirs->outputs[i].local;
    if (ours.sharding != nullptr ? ours.sharding->shape != other.shape
                                 : ours.local->elements() > other.elements()) {
      return true;
    }
  }
  return false;
}

/// Positions or a mask, made for the size of a shard and then combined with that shard.
bool is_table(const Alignment& alignment, Id id, const std::set<Id>& suspects) {
  const Dataflow& rank = alignment.first();
  const Node& node = rank[id];
  const Node* theirs = alignment.counterpart(id);
  if (!node.inputs.empty() || !node.digest.empty() || node.outputs.empty() || theirs == nullptr ||
      theirs->outputs.empty() ||
      node.outputs.front().local->elements() >= theirs->outputs.front().local->elements()) {
    return false;
  }
  const auto takes_a_shard = [&rank](Id user) {
    return std::ranges::any_of(rank[user].parents,
                               [&rank](Id parent) { return rank[parent].name == kToLocal; });
  };
  return any_node(suspects, [&](Id user) {
    const auto plain =
        rank.ancestors({user}, [&rank](Id other) { return rank[other].on_dtensors; });
    return plain.contains(id) && any_node(plain, takes_a_shard);
  });
}

bool sums_by_hand(const Dataflow& rank, Id id) {
  const Node& node = rank[id];
  const Context& context = rank.context(id);
  if (node.collective() != nullptr) {
    return !node.collective()->reduce.empty() && context.agent.empty();
  }
  return node.name == kFromLocal && context.phase != Phase::kBackward &&
         std::ranges::any_of(node.outputs, [](const Piece& output) {
           return output.sharding != nullptr && output.sharding->has(Placement::Kind::kPartial);
         });
}

bool is_read(const Dataflow& rank, const std::set<Id>& nodes) {
  std::vector<Id> reads;
  for (Id node = 0; node < rank.size(); ++node) {
    const Call* call = rank[node].call;
    if (call != nullptr && !rank[node].on_dtensors && call->kind == Call::Kind::kRead) {
      reads.push_back(node);
    }
  }
  return any_node(rank.ancestors(reads), [&](Id node) { return nodes.contains(node); });
}

/// The numbers of ranks that a script may divide by.
class GroupSizes {
 public:
  explicit GroupSizes(const Alignment& alignment) {
    sizes_.insert(static_cast<int>(alignment.ranks.size()));
    const Trace& trace = alignment.first().trace();
    for (const TensorType& type : trace.types) {
      if (!type.is_dtensor()) continue;
      sizes_.insert(trace.meshes[type.mesh].shape.begin(), trace.meshes[type.mesh].shape.end());
    }
    sizes_.erase(1);
  }

  /// The one that `number` is within `share` of; else 0.
  [[nodiscard]] int near(double number, double share) const {
    const auto found =
        std::ranges::find_if(sizes_, [&](int size) { return is_close(number, size, share); });
    return found == sizes_.end() ? 0 : *found;
  }

 private:
  std::set<int> sizes_;
};

/// What the script adds up over the ranks by itself may be meant to differ from one rank's value.
std::string reason_about_sums(const Alignment& alignment, const std::set<Id>& suspects,
                              const Match& result, const std::vector<Id>& origins,
                              bool is_gradient) {
  const Dataflow& rank = alignment.first();
  std::set<Id> sums = suspects;
  std::erase_if(sums, [&rank](Id node) { return !sums_by_hand(rank, node); });
  if (sums.empty()) return "";
  for (const Id sum : sums) {
    if (!any_node(rank.ancestors(rank[sum].parents), [&](Id node) {
          return rank[node].is_distributed() || takes_its_own_way(alignment, node);
        })) {
      return "it adds up what each rank computes alone at " + rank.place(sum).line();
    }
  }

  const GroupSizes sizes(alignment);
  std::set<Id> nearby = is_gradient ? rank.ancestors(origins) : suspects;
  for (const Id node : suspects)
    nearby.insert(rank[node].parents.begin(), rank[node].parents.end());
  for (const Id node : nearby) {
    const Node* theirs = alignment.counterpart(node);
    if (theirs == nullptr || theirs->call == nullptr) continue;
    const int size = sizes.near(divisor_of(*theirs->call).value_or(0), 1e-9);
    if (size != 0 && rank.context(node).phase != Phase::kSetup) {
      return fmt::format("the factor {} at {} may be the number of ranks", size,
                         rank.place(node).line());
    }
  }

  const Comparison& comparison = result.comparison;
  const bool is_metric = !is_gradient && elements_of(result.sharding.shape) <= kMetricElements;
  const auto is_collective = [&rank](Id node) { return rank[node].collective() != nullptr; };
  if (is_metric && (any_node(sums, is_collective) || is_read(rank, sums)) &&
      comparison.expected != 0 && sizes.near(comparison.found / comparison.expected, 0.02) != 0) {
    return "it is a sum over the ranks, which the script may divide in Python";
  }
  return "";
}

}  // namespace

std::string reason_to_skip_module(const Dataflow& rank, const TopLevelModule& module) {
  for (const ModuleCall& call : module.calls) {
    for (const Id node : rank.nodes_in(call.ops)) {
      if (rank[node].is_random()) return "it draws random numbers at " + rank.place(node).line();
      if (rank[node].call != nullptr && has_trait(*rank[node].call, Trait::kJoinsStatistics)) {
        return "it normalizes over the batches of all ranks at " + rank.place(node).line();
      }
    }
  }
  if (module.takes_objects) return "it is given an object that may hold state";
  return rearranged_parameter(rank, module);
}

std::string reason_to_skip_own_inputs(const Dataflow& rank, const TopLevelModule& module,
                                      const std::vector<int>& batch) {
  const auto is_inside = [&batch](int other) { return std::ranges::count(batch, other) > 0; };
  for (const ModuleCall& call : module.calls) {
    for (const Id node : rank.nodes_in(call.ops)) {
      const Collective* collective = rank[node].collective();
      if (collective != nullptr && rank.context(node).agent.empty() &&
          !routes_all_tokens(*collective) && !collective->dtype.starts_with('i') &&
          !std::ranges::all_of(rank.trace().groups[collective->group].ranks, is_inside)) {
        return "it takes in what other ranks compute at " + rank.place(node).line();
      }
    }
  }
  return "";
}

std::string reason_to_skip_gradient(const Dataflow& rank, const TopLevelModule& module,
                                    const std::string& parameter) {
  const Moment* after_backward = find_named(module.gradients, parameter);
  const Moment* last = find_named(module.final_gradients, parameter);
  const auto origins_of = [&rank](const Moment* one, const Moment* other) {
    const Moment* found = one != nullptr ? one : other;
    return found == nullptr ? std::vector<Id>() : rank.piece(*found).origins;
  };
  const std::vector<Id> made_by = origins_of(after_backward, last);
  const Id complete = made_by.empty() ? 0 : made_by.back();
  for (const Id node : rank.ancestors(origins_of(last, after_backward))) {
    const Context& context = rank.context(node);
    if (rank[node].collective() != nullptr && !rank[node].is(CollectiveKind::kRecv) &&
        (node > complete || context.phase == Phase::kBackward) &&
        !module.modules.contains(context.module) && context.agent.empty()) {
      return "the script reduces gradients by itself at " + rank.place(node).line();
    }
  }
  if (module.in_autograd_grad) return "the script also differentiates it with `autograd.grad`";
  if (module.has_gradient_hooks) return "hooks of the script change its gradients";
  return module.has_other_paths ? "the loss depends on it not only through its outputs" : "";
}

std::string reason_to_skip_script(const Alignment& alignment, const Trail& trail,
                                  const Match& result, const std::vector<Id>& origins,
                                  bool is_gradient) {
  const Dataflow& rank = alignment.first();
  std::set<Id> suspects = trail.nodes;
  suspects.insert(origins.begin(), origins.end());
  // Other data would not give an exact multiple: this is a sum where an average was due.
  const bool is_multiple = GroupSizes(alignment).near(result.comparison.factor, 1e-3) != 0;
  for (const Id node : is_gradient && !is_multiple ? rank.ancestors(origins) : suspects) {
    if (takes_its_own_way(alignment, node)) {
      return "its data depends on the rank at " + rank.place(node).line();
    }
  }
  for (const Id node : suspects) {
    if (brings_other_data(alignment, node) && !is_table(alignment, node, suspects)) {
      return "its data depends on the rank or their number at " + rank.place(node).line();
    }
  }
  std::string reason = reason_about_sums(alignment, suspects, result, origins, is_gradient);
  for (const TopLevelModule& module : rank.recording().modules) {
    if (reason.empty()) reason = rearranged_parameter(rank, module);
  }
  return reason;
}

bool inputs_depend_on_rank(const Ranks& ranks) {
  const Alignment alignment(ranks, nullptr);
  const Dataflow& rank = alignment.first();
  std::vector<Id> origins;
  for (const TopLevelModule& module : rank.recording().modules) {
    for (const ModuleCall& call : module.calls) {
      for (const Moment input : call.inputs) {
        std::ranges::copy(rank.piece(input).origins, std::back_inserter(origins));
      }
    }
  }
  return any_node(rank.ancestors(origins), [&](Id node) {
    return takes_its_own_way(alignment, node) ||
           !has_digest_everywhere(alignment, node, rank[node].digest);
  });
}

}  // namespace shardlens::validation
