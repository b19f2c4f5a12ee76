#include "server/analysis/validation/replicas.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "server/analysis/validation/operators.h"

namespace shardlens::validation {
namespace {

constexpr const char* kUnlikeCalls = "the ranks do not call it alike";

template <typename T>
const T* item_at(const std::vector<T>& list, std::size_t position) {
  return position < list.size() ? &list[position] : nullptr;
}

std::vector<int> sorted_ranks(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  return ranks;
}

/// The meshes that the module computes on. Those of data parallelism only store parameters.
std::set<std::vector<int>> meshes_of(const Dataflow& rank, const TopLevelModule& module) {
  std::set<std::vector<int>> meshes;
  const auto add = [&meshes](const Piece& piece) {
    if (piece.sharding != nullptr) meshes.insert(piece.sharding->ranks);
  };
  for (const ModuleCall& call : module.calls) {
    for (const Id node : rank.nodes_in(call.ops)) std::ranges::for_each(rank[node].outputs, add);
    for (const Moment input : call.inputs) add(rank.piece(input));
  }
  for (const auto& [name, member] : module.calls.front().members) {
    if (find_named(module.averaged, name) == nullptr) add(rank.piece(member));
  }
  return meshes;
}

/// The sharding with which an input, or something of its leading sizes, is wrapped in a DTensor.
const Sharding* declared_sharding(const Dataflow& rank, const ModuleCall& call,
                                  const Piece& input) {
  const Shape& shape = input.local->shape;
  // For each window that is computed from the input, how many leading sizes it has kept.
  std::map<Id, std::int64_t> kept = {{input.window, std::ssize(shape)}};
  for (const Id id : rank.nodes_in(call.ops)) {
    const Node& node = rank[id];
    std::int64_t reached = -1;
    for (const Id window : node.inputs) {
      if (kept.contains(window)) reached = std::max(reached, kept[window]);
    }
    if (reached < 0) continue;
    const Sharding* sharding = node.outputs.empty() ? nullptr : node.outputs.front().sharding;
    if (node.name == kFromLocal && sharding != nullptr) {
      const auto fits = [reached](const Axis& axis) {
        return axis.kind == Placement::Kind::kReplicate ||
               (axis.kind == Placement::Kind::kShard && axis.dim < reached);
      };
      const bool carries_over =
          sharding->has(Placement::Kind::kShard) && std::ranges::all_of(sharding->axes, fits);
      return node.inputs.front() == input.window || carries_over ? sharding : nullptr;
    }
    for (const Piece& output : node.outputs) {
      const auto same = std::ranges::mismatch(shape, output.local->shape).in1 - shape.begin();
      kept[output.window] = std::min<std::int64_t>(same, reached);
    }
  }
  return nullptr;
}

/// Parameters may span more ranks than an input does, as SimpleFSDP's do.
std::set<std::vector<int>> batches_of(const Replica& replica, const Values& values) {
  const std::vector<ModuleCall>& calls = replica.module().calls;
  for (std::size_t call = 0; call < calls.size(); ++call) {
    for (std::size_t position = 0; position < calls[call].inputs.size(); ++position) {
      const Pieces pieces = replica.input(call, position);
      std::set<std::vector<int>> parts;
      for (const int rank : replica.ranks) {
        const Replica alone{replica.all, replica.copies, {rank}};
        const Pieces own = alone.input(call, position);
        if (const Sharding* lies = first_piece(own).sharding)
          parts.insert(sorted_ranks(lies->ranks));
      }
      if (parts.size() > 1) return parts;
      parts.clear();
      bool all_declare = true;
      for (const auto& [rank, piece] : pieces) {
        const Sharding* declared =
            declared_sharding(replica.all->at(rank), replica.module_on(rank).calls[call], piece);
        all_declare = all_declare && declared != nullptr;
        if (declared != nullptr) parts.insert(sorted_ranks(declared->ranks));
      }
      if (all_declare && parts.size() > 1 && !values.same_everywhere(pieces)) return parts;
    }
  }
  return {};
}

bool has_whole_inputs(const Replica& replica, const Values& values) {
  const std::vector<ModuleCall>& calls = replica.module().calls;
  for (std::size_t call = 0; call < calls.size(); ++call) {
    for (std::size_t position = 0; position < calls[call].inputs.size(); ++position) {
      if (!input_sharding(replica, call, position, values)) return false;
    }
  }
  return true;
}

}  // namespace

const TopLevelModule& Replica::module_on(int rank) const {
  const auto position = copies->find(rank);
  if (position == copies->end()) throw Incomparable(kUnlikeCalls);
  return all->at(rank).recording().modules.at(position->second);
}

Pieces Replica::pieces(const Pick& pick) const {
  const auto piece_on = [&](int rank) {
    const Moment* moment = pick(module_on(rank));
    if (moment == nullptr) throw Incomparable(kUnlikeCalls);
    return all->at(rank).piece(*moment);
  };
  const Sharding* sharding = piece_on(ranks.front()).sharding;
  Pieces found;
  for (const int rank : sharding != nullptr ? sharding->ranks : ranks) {
    found.emplace(rank, piece_on(rank));
  }
  return found;
}

Pieces Replica::member(std::size_t call, const std::string& name) const {
  return pieces([&](const TopLevelModule& own) {
    return call < own.calls.size() ? find_named(own.calls[call].members, name) : nullptr;
  });
}

Pieces Replica::input(std::size_t call, std::size_t position) const {
  return pieces([&](const TopLevelModule& own) {
    return call < own.calls.size() ? item_at(own.calls[call].inputs, position) : nullptr;
  });
}

Pieces Replica::output(std::size_t call, std::size_t position) const {
  return pieces([&](const TopLevelModule& own) {
    return call < own.calls.size() ? item_at(own.calls[call].outputs, position) : nullptr;
  });
}

Pieces Replica::tangent(std::size_t call, int position, std::size_t arrival) const {
  return pieces([&](const TopLevelModule& own) {
    const bool has_any = call < own.calls.size() && own.calls[call].tangents.contains(position);
    return has_any ? item_at(own.calls[call].tangents.at(position), arrival) : nullptr;
  });
}

Pieces Replica::gradient(const std::string& name) const {
  return pieces([&](const TopLevelModule& own) {
    const Moment* after_backward = find_named(own.gradients, name);
    return after_backward != nullptr ? after_backward : find_named(own.final_gradients, name);
  });
}

std::vector<ModuleOnRanks> find_sharded_modules(const Ranks& ranks) {
  using Kind = std::pair<std::string, std::set<std::string>>;
  std::map<std::pair<Kind, int>, std::size_t> positions;
  std::vector<ModuleOnRanks> found;
  for (const Dataflow& rank : ranks) {
    const bool sends = std::ranges::any_of(rank.nodes(), [](const Node& node) {
      return node.is(CollectiveKind::kSend) || node.is(CollectiveKind::kRecv);
    });
    std::map<Kind, int> seen;
    int position = -1;
    for (const TopLevelModule& module : rank.recording().modules) {
      ++position;
      if (module.calls.empty()) continue;
      if (!sends && module.averaged.empty() && meshes_of(rank, module).empty() &&
          !communicates_by_hand(rank, module)) {
        continue;
      }
      const Kind kind{module.class_name, member_names(module)};
      const auto [entry, is_new] = positions.try_emplace({kind, seen[kind]++}, found.size());
      if (is_new) found.emplace_back();
      found[entry->second][rank.rank()] = position;
    }
  }
  return found;
}

std::vector<Piece> pieces_of_modules(const Ranks& ranks,
                                     const std::vector<ModuleOnRanks>& modules) {
  std::vector<Piece> pieces;
  for (const ModuleOnRanks& copies : modules) {
    for (const auto& [number, position] : copies) {
      const Dataflow& rank = ranks.at(number);
      const auto add = [&](const auto& moments) {
        for (const Moment moment : moments) pieces.push_back(rank.piece(moment));
      };
      const TopLevelModule& module = rank.recording().modules.at(position);
      add(std::views::values(module.gradients));
      add(std::views::values(module.final_gradients));
      for (const ModuleCall& call : module.calls) {
        add(std::views::values(call.members));
        add(call.inputs);
        add(call.outputs);
        for (const auto& [output, tangents] : call.tangents) add(tangents);
        for (const auto& [input, gradients] : call.input_gradients) add(gradients);
      }
    }
  }
  return pieces;
}

std::vector<Replica> find_replicas(const Ranks& ranks, const ModuleOnRanks& module,
                                   const Values& values) {
  std::map<int, std::set<int>> groups;
  for (const auto& [rank, position] : module) groups[rank] = {rank};
  for (const auto& [rank, position] : module) {
    for (const auto& mesh : meshes_of(ranks[rank], ranks[rank].recording().modules[position])) {
      std::set<int> joined;
      for (const int member : mesh) {
        if (groups.contains(member)) joined.insert(groups[member].begin(), groups[member].end());
      }
      for (const int member : joined) groups[member] = joined;
    }
  }
  std::vector<Replica> replicas;
  for (const auto& [rank, group] : groups) {
    if (rank != *group.begin()) continue;
    const Replica replica{&ranks, &module, {group.begin(), group.end()}};
    if (const auto batches = batches_of(replica, values); !batches.empty()) {
      for (const std::vector<int>& batch : batches) replicas.push_back({&ranks, &module, batch});
    } else if (has_whole_inputs(replica, values)) {
      replicas.push_back(replica);
    } else if (communicates_by_hand(replica.first(), replica.module())) {
      for (const int member : group) replicas.push_back({&ranks, &module, {member}});
    } else {
      throw Incomparable("an input differs between ranks, and no placement is declared for it");
    }
  }
  return replicas;
}

int sender_of(const Dataflow& rank, std::vector<Id> origins, const std::function<bool(Id)>& stop) {
  int sender = -1;
  for (const Id node : rank.ancestors(std::move(origins), stop)) {
    if (rank[node].is(CollectiveKind::kRecv)) sender = rank[node].collective()->peer;
  }
  return sender;
}

int sender_of(const Dataflow& rank, const ModuleCall& call) {
  std::vector<Id> origins;
  for (const Moment input : call.inputs) {
    std::ranges::copy(rank.piece(input).origins, std::back_inserter(origins));
  }
  return sender_of(rank, std::move(origins), {});
}

std::vector<Stages> find_pipelines(const std::vector<Replica>& replicas) {
  std::vector<int> senders;
  for (const Replica& replica : replicas) {
    senders.push_back(sender_of(replica.first(), replica.module().calls.back()));
  }
  std::vector<Stages> pipelines;
  for (std::size_t start = 0; start < replicas.size(); ++start) {
    if (senders[start] >= 0) continue;
    Stages& stages = pipelines.emplace_back(1, replicas[start]);
    std::set<std::size_t> taken;
    for (std::size_t next = 0; next < replicas.size();) {
      if (std::ranges::count(stages.back().ranks, senders[next]) > 0 && taken.insert(next).second) {
        stages.push_back(replicas[std::exchange(next, 0)]);
      } else {
        ++next;
      }
    }
  }
  if (pipelines.empty()) throw Incomparable("no stage of the pipeline is the first");
  return pipelines;
}

std::optional<Sharding> input_sharding(const Replica& replica, std::size_t call,
                                       std::size_t position, const Values& values) {
  const Pieces pieces = replica.input(call, position);
  const Piece& own = pieces.at(replica.ranks.front());
  if (own.sharding != nullptr) return *own.sharding;
  const Sharding* declared = declared_sharding(replica.first(), replica.module().calls[call], own);
  if (declared != nullptr && std::ranges::includes(replica.ranks, sorted_ranks(declared->ranks))) {
    return *declared;
  }
  if (!values.same_everywhere(pieces)) return std::nullopt;
  return Sharding::plain(replica.ranks, Placement::Kind::kReplicate);
}

bool communicates_by_hand(const Dataflow& rank, const TopLevelModule& module) {
  return std::ranges::any_of(module.calls, [&rank](const ModuleCall& call) {
    return std::ranges::any_of(rank.nodes_in(call.ops), [&rank](Id node) {
      return rank[node].collective() != nullptr && rank.context(node).agent.empty();
    });
  });
}

std::set<std::string> member_names(const TopLevelModule& module) {
  std::set<std::string> names;
  for (const auto& [name, member] : module.calls.at(0).members) names.insert(name);
  return names;
}

}  // namespace shardlens::validation
