#include "server/analysis/variance/axis.h"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <set>
#include <unordered_set>
#include <utility>

namespace shardlens::variance {

Axis::Axis(const Trace& trace, Group group) : trace_(trace), group_(std::move(group)) {
  const std::unordered_set<int> members(group_.ranks.begin(), group_.ranks.end());
  for (const Group& other : trace.groups) {
    const auto shared =
        std::ranges::count_if(other.ranks, [&](int rank) { return members.contains(rank); });
    const bool inside = shared == std::ssize(other.ranks);
    if (shared <= 1) {
      relations_.push_back(Relation::kCrosses);
    } else if (shared == size()) {
      relations_.push_back(inside ? Relation::kEqual : Relation::kEncloses);
    } else {
      relations_.push_back(inside ? Relation::kInside : Relation::kOverlaps);
    }
  }
}

Axis::Relation Axis::relation(Id group) const {
  return group == kNone ? Relation::kOverlaps : relations_[group];
}

bool Axis::innermost() const { return std::ranges::count(relations_, Relation::kInside) == 0; }

const Placement* Axis::placement(const TensorType& type) const {
  if (type.is_dtensor()) {
    const std::vector<Id>& groups = trace_.meshes[type.mesh].groups;
    for (std::size_t index = 0; index < std::min(groups.size(), type.placements.size()); ++index) {
      if (relation(groups[index]) == Relation::kEqual) {
        return &type.placements[index];
      }
    }
  }
  return nullptr;
}

std::optional<State> Axis::declared(const TensorType& type) const {
  const Mesh& mesh = trace_.meshes[type.mesh];
  const State differing = varying_state(State::Source::kPlacement, kNoDim, kNone, kNone);
  std::int64_t replicas = 1;
  for (std::size_t index = 0; index < std::min(mesh.groups.size(), type.placements.size());
       ++index) {
    const Relation lies = relation(mesh.groups[index]);
    const Placement& placement = type.placements[index];
    if (lies == Relation::kCrosses || lies == Relation::kOverlaps) {
      continue;
    }
    if (placement.kind == Placement::Kind::kShard) {
      return differing.along(lies == Relation::kEqual ? placement.dim : kNoDim);
    }
    if (placement.kind == Placement::Kind::kPartial) {
      return lies == Relation::kEqual ? differing.summed(State::Sum::kReduction, kNone) : differing;
    }
    replicas *= mesh.shape[index];
  }
  return replicas >= size() ? std::optional(same_state()) : std::nullopt;
}

std::vector<Axis> axes_of(const Trace& trace) {
  std::vector<bool> used(trace.groups.size());
  for (const TensorType& type : trace.types) {
    if (type.is_dtensor()) {
      for (const Id group : trace.meshes[type.mesh].groups) {
        if (group != kNone) {
          used[group] = true;
        }
      }
    }
  }
  // Of groups with the same ranks, a mesh's has the name that the user knows.
  std::vector<std::size_t> order(trace.groups.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_partition(order, [&](std::size_t index) -> bool { return used[index]; });
  for (const Call& call : trace.calls) {
    if (call.collective && call.collective->group != kNone && !call.collective->reduce.empty()) {
      used[call.collective->group] = true;
    }
  }
  std::vector<Axis> axes;
  std::set<std::vector<int>> taken;
  for (const std::size_t index : order) {
    const Group& group = trace.groups[index];
    if (group.ranks.size() > 1 && std::ranges::count(group.ranks, trace.rank) > 0) {
      Axis axis(trace, group);
      if ((used[index] || axis.innermost()) && taken.insert(group.ranks).second) {
        axes.push_back(std::move(axis));
      }
    }
  }
  if (axes.empty() && trace.world_size > 1) {
    Group world{"world", std::vector<int>(trace.world_size)};
    std::iota(world.ranks.begin(), world.ranks.end(), 0);
    axes.emplace_back(trace, std::move(world));
  }
  return axes;
}

}  // namespace shardlens::variance
