#pragma once

#include <functional>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "server/analysis/validation/results.h"

namespace shardlens::validation {

/// The nodes of a rank that may have counterparts elsewhere.
struct Scope {
  const Dataflow* rank = nullptr;
  std::vector<Id> nodes;
  int outer_frames = 0;  ///< How many frames of their stacks the reference lacks.
};

/// Nodes correspond when the same op runs equally often at the same place. They are named by their
/// id on the first rank.
struct Alignment {
  /// Without a reference, only the ranks are aligned.
  Alignment(const std::vector<Scope>& scopes, const Dataflow* unsharded);
  /// For all nodes of all ranks.
  Alignment(const Ranks& all, const Dataflow* unsharded);

  [[nodiscard]] const Dataflow& first() const { return *ranks.front(); }
  /// Null if the node has no counterpart.
  [[nodiscard]] const Node* counterpart(Id node) const;
  /// On each rank; empty unless all have it.
  [[nodiscard]] std::vector<const Node*> nodes_on_ranks(Id node) const;
  /// Each with the reference's. Empty if the node has no counterpart.
  [[nodiscard]] std::vector<std::pair<Pieces, Piece>> outputs(Id node) const;

  std::vector<const Dataflow*> ranks;
  const Dataflow* reference;
  std::map<Id, std::vector<Id>> on_ranks;
  std::map<Id, Id> in_reference;
};

/// What lies between a wrong result and the last values that were right.
struct Trail {
  std::set<Id> nodes;
  std::map<Id, Match> differing;  ///< Some of those nodes.
};

/// What a node's value tells about the cause of a wrong result.
enum class Weight : std::uint8_t { kRight, kUnknown, kWrong };
/// Asked first with no match, where only `kRight` counts, and then with each output that differs.
using Weigh = std::function<Weight(Id node, const Match* differing)>;

/// Executes both sides again, this time looking at every value that the result, which `origins`
/// made, depends on. `values` only tells the ranks' programs.
Trail follow_back(const std::vector<Id>& origins, const Match& result, const Alignment& alignment,
                  const Values& values, const Weigh& weigh = {});

/// The first value of the trail that differs, or else the result itself.
Divergence first_divergence(const Trail& trail, const Dataflow& rank, const Result& result,
                            const Match& match, ReferenceKind reference);

}  // namespace shardlens::validation
