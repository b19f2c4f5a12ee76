#include "server/analysis/validation/alignment.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <string_view>
#include <tuple>

namespace shardlens::validation {
namespace {

/// An error this much smaller than the result's is rounding, even where no formula allows for it.
constexpr double kNegligibleShare = 1.0 / 30;

/// The name, the expression, the module's path, and whether it is in backward.
using NodeKey = std::tuple<std::string_view, std::string_view, std::optional<std::string>, bool>;
using NodeTable = std::map<NodeKey, std::vector<Id>>;

NodeTable nodes_by_place(const Scope& scope) {
  const Dataflow& rank = *scope.rank;
  NodeTable table;
  for (const Id node : scope.nodes) {
    const Context& context = rank.context(node);
    if (!context.agent.empty()) continue;
    const Id frame = rank.depth(context.frame) > scope.outer_frames ? context.frame : kNone;
    std::optional<std::string> module;
    if (context.module != kNone) module = rank.trace().modules[context.module].path;
    table[{rank[node].name, rank.frame_key(frame), module, context.phase == Phase::kBackward}]
        .push_back(node);
  }
  return table;
}

Scope whole_scope(const Dataflow& rank) { return {&rank, rank.nodes_in(rank.recording().ops)}; }

std::vector<Scope> whole_scopes(const Ranks& ranks) {
  std::vector<Scope> scopes;
  for (const Dataflow& rank : ranks) scopes.push_back(whole_scope(rank));
  return scopes;
}

}  // namespace

Alignment::Alignment(const std::vector<Scope>& scopes, const Dataflow* unsharded)
    : reference(unsharded) {
  std::vector<NodeTable> tables;
  for (const Scope& scope : scopes) {
    ranks.push_back(scope.rank);
    tables.push_back(nodes_by_place(scope));
  }
  NodeTable theirs = reference == nullptr ? NodeTable() : nodes_by_place(whole_scope(*reference));
  for (const auto& entry : tables.front()) {
    const NodeKey& key = entry.first;
    const std::vector<Id>& own = entry.second;
    const auto runs_as_often = [&](NodeTable& table) { return table[key].size() == own.size(); };
    if (!std::ranges::all_of(tables, runs_as_often)) continue;
    for (std::size_t position = 0; position < own.size(); ++position) {
      for (NodeTable& table : tables) on_ranks[own[position]].push_back(table[key][position]);
      if (runs_as_often(theirs)) in_reference[own[position]] = theirs[key][position];
    }
  }
}

Alignment::Alignment(const Ranks& all, const Dataflow* unsharded)
    : Alignment(whole_scopes(all), unsharded) {}

const Node* Alignment::counterpart(Id node) const {
  const auto found = in_reference.find(node);
  return found == in_reference.end() ? nullptr : &(*reference)[found->second];
}

std::vector<const Node*> Alignment::nodes_on_ranks(Id node) const {
  std::vector<const Node*> nodes;
  if (const auto found = on_ranks.find(node); found != on_ranks.end()) {
    for (const Id own : found->second) nodes.push_back(&(*ranks[nodes.size()])[own]);
  }
  return nodes;
}

std::vector<std::pair<Pieces, Piece>> Alignment::outputs(Id node) const {
  const Node* theirs = counterpart(node);
  if (theirs == nullptr) return {};
  std::vector<std::pair<Pieces, Piece>> pairs;
  for (const Piece& piece : theirs->outputs) pairs.emplace_back(Pieces(), piece);
  for (auto rank = ranks.begin(); const Node* own : nodes_on_ranks(node)) {
    if (own->outputs.size() != pairs.size()) return {};
    for (std::size_t index = 0; index < pairs.size(); ++index) {
      pairs[index].first.emplace((*rank)->rank(), own->outputs[index]);
    }
    ++rank;
  }
  return pairs;
}

Trail follow_back(const std::vector<Id>& origins, const Match& result, const Alignment& alignment,
                  const Values& values, const Weigh& weigh) {
  std::vector<Piece> ours;
  std::vector<Piece> theirs;
  const auto is_settled = [&weigh](Id node) {
    return weigh && weigh(node, nullptr) == Weight::kRight;
  };
  for (const Id node : alignment.first().ancestors(origins, is_settled)) {
    for (const auto& [pieces, piece] : alignment.outputs(node)) {
      append_pieces(ours, pieces);
      theirs.push_back(piece);
    }
  }
  Values found = values.fresh();
  found.try_more_layouts();
  found.execute(ours);
  Values expected = values_of(values.backend(), *alignment.reference);
  expected.execute(theirs);

  const double negligible = std::min(result.comparison.error, 1.0) * kNegligibleShare;
  Trail trail;
  trail.nodes = alignment.first().ancestors(origins, [&](Id node) {
    if (is_settled(node)) return true;
    std::optional<bool> agrees;
    for (const auto& [pieces, piece] : alignment.outputs(node)) {
      std::optional<Match> match = found.match(pieces, expected[piece], true);
      const bool has_match = match.has_value();
      if (match && match->comparison.differs() && match->comparison.error > negligible) {
        const Weight weight = weigh ? weigh(node, &*match) : Weight::kWrong;
        if (weight == Weight::kWrong) trail.differing.emplace(node, std::move(*match));
        if (weight != Weight::kRight) return false;
      }
      if (!agrees) agrees = has_match;
    }
    return agrees.value_or(false);
  });
  found.release();
  expected.release();
  return trail;
}

Divergence first_divergence(const Trail& trail, const Dataflow& rank, const Result& result,
                            const Match& match, ReferenceKind reference) {
  const double error = match.comparison.error;
  const Fields details = {{"reference", spell(reference)},
                          {"subject", result.subject},
                          {"subject_error", std::isfinite(error) ? error : 1.0}};
  for (const auto& [node, own] : trail.differing) {
    if (rank.context(node).frame == kNone) continue;
    const std::string name(rank[node].name);
    return {"unsharded", rank.place(node), own.rank(), own.comparison, name, details};
  }
  return {"unsharded", result.place, match.rank(), match.comparison, "", details};
}

}  // namespace shardlens::validation
