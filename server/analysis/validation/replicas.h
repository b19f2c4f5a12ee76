#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "server/analysis/validation/values.h"

namespace shardlens::validation {

/// One top-level module of the script: for each rank that has it, its position in the recording.
using ModuleOnRanks = std::map<int, int>;

/// The ranks that run one copy of a module on one batch.
struct Replica {
  /// Picks a tensor of a rank's module; null if it has none.
  using Pick = std::function<const Moment*(const TopLevelModule&)>;

  const Ranks* all = nullptr;
  const ModuleOnRanks* copies = nullptr;
  std::vector<int> ranks;  ///< Sorted.

  [[nodiscard]] const Dataflow& first() const { return all->at(ranks.front()); }
  [[nodiscard]] const TopLevelModule& module() const { return module_on(ranks.front()); }
  [[nodiscard]] const TopLevelModule& module_on(int rank) const;

  // From the replica's ranks, or from those of the value's mesh. They throw `Incomparable` if one
  // of those lacks it.
  [[nodiscard]] Pieces pieces(const Pick& pick) const;
  [[nodiscard]] Pieces member(std::size_t call, const std::string& name) const;
  [[nodiscard]] Pieces input(std::size_t call, std::size_t position) const;
  [[nodiscard]] Pieces output(std::size_t call, std::size_t position) const;
  [[nodiscard]] Pieces tangent(std::size_t call, int position, std::size_t arrival) const;
  [[nodiscard]] Pieces gradient(const std::string& name) const;
};

/// The replicas that one batch passes through: one, unless they form a pipeline.
using Stages = std::vector<Replica>;

/// The top-level modules that take part in the sharding, or in a pipeline.
std::vector<ModuleOnRanks> find_sharded_modules(const Ranks& ranks);
/// All that `Replica` can pick of them.
std::vector<Piece> pieces_of_modules(const Ranks& ranks, const std::vector<ModuleOnRanks>& modules);

/// Ranks belong together when DTensors join them, unless each feeds in a batch of its own. Throws
/// `Incomparable`. `ranks` and `module` must outlive the result.
std::vector<Replica> find_replicas(const Ranks& ranks, const ModuleOnRanks& module,
                                   const Values& values);
/// Of the last message among `Dataflow::ancestors`; -1 if there is none.
int sender_of(const Dataflow& rank, std::vector<Id> origins, const std::function<bool(Id)>& stop);
/// The rank from which a stage of a pipeline receives its input; -1 for the first stage.
int sender_of(const Dataflow& rank, const ModuleCall& call);
/// Chains each replica to the one that sends it its input. Throws `Incomparable`.
std::vector<Stages> find_pipelines(const std::vector<Replica>& replicas);

/// A plain input lies as the `from_local` that it reaches declares, or is replicated.
std::optional<Sharding> input_sharding(const Replica& replica, std::size_t call,
                                       std::size_t position, const Values& values);
/// Whether the module's own code calls collectives.
bool communicates_by_hand(const Dataflow& rank, const TopLevelModule& module);
std::set<std::string> member_names(const TopLevelModule& module);

}  // namespace shardlens::validation
