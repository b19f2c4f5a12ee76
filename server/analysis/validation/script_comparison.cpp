#include "server/analysis/validation/script_comparison.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/validation/alignment.h"
#include "server/analysis/validation/operators.h"
#include "server/analysis/validation/skip_reasons.h"

namespace shardlens::validation {
namespace {

/// The forward nodes that come from something distributed, and have a counterpart.
std::set<Id> candidates_of(const Alignment& alignment) {
  const Dataflow& rank = alignment.first();
  std::vector<bool> distributed(rank.size());
  std::set<Id> candidates;
  for (Id id = 0; id < rank.size(); ++id) {
    const Node& node = rank[id];
    distributed[id] =
        node.is_distributed() ||
        std::ranges::any_of(node.parents, [&](Id from) -> bool { return distributed[from]; });
    const Phase phase = rank.context(id).phase;
    // It would stand in for the loss.
    const bool is_bookkeeping = node.call != nullptr && has_trait(*node.call, Trait::kBookkeeping);
    if (distributed[id] && (phase == Phase::kSetup || phase == Phase::kForward) &&
        !is_bookkeeping && !node.parallelizing && !alignment.outputs(id).empty()) {
      candidates.insert(id);
    }
  }
  return candidates;
}

/// Has `values` keep them, and `wanted` too. The very last nodes usually cover all others, whose
/// values then need not be kept.
std::set<Id> last_whole_values(const Alignment& alignment, std::vector<Piece> wanted,
                               Values& values) {
  const Dataflow& rank = alignment.first();
  const std::set<Id> candidates = candidates_of(alignment);
  std::vector<Id> parents;
  for (const Id node : candidates)
    std::ranges::copy(rank[node].parents, std::back_inserter(parents));
  const std::set<Id> used = rank.ancestors(parents);
  std::set<Id> found;
  std::set<Id> covered;
  for (const bool is_used : {false, true}) {
    std::set<Id> nodes = candidates;
    std::erase_if(
        nodes, [&](Id node) { return used.contains(node) != is_used || covered.contains(node); });
    for (const Id node : nodes) append_pieces(wanted, alignment.outputs(node).front().first);
    if (!wanted.empty()) values.execute(std::exchange(wanted, {}));
    for (const Id node : std::views::reverse(nodes)) {
      if (covered.contains(node)) continue;
      const Pieces pieces = alignment.outputs(node).front().first;
      if (first_piece(pieces).sharding == nullptr && !values.same_everywhere(pieces)) continue;
      found.insert(node);
      covered.merge(rank.ancestors({node}, [&](Id other) { return covered.contains(other); }));
    }
  }
  return found;
}

/// Nothing if other tensors get a gradient on one rank.
std::optional<std::vector<Result>> gradient_results(const Ranks& ranks, const Dataflow& alone) {
  const Named<Moment>& theirs = alone.recording().gradients;
  for (const Dataflow& rank : ranks) {
    if (rank.recording().gradients.size() != theirs.size()) return std::nullopt;
  }
  std::vector<Result> results;
  for (const auto& [name, moment] : theirs) {
    Result result{.subject = name.starts_with('#') ? "the gradient of a tensor"
                                                   : fmt::format("the gradient of `{}`", name),
                  .terms = {{&alone, alone.piece(moment)}},
                  .gradient_of = name};
    for (const Dataflow& rank : ranks) {
      const Moment* own = find_named(rank.recording().gradients, name);
      if (own == nullptr) return std::nullopt;
      result.pieces.emplace(rank.rank(), rank.piece(*own));
    }
    const std::vector<Id>& origins = first_piece(result.pieces).origins;
    if (!origins.empty()) result.place = ranks.front().place(origins.back());
    results.push_back(std::move(result));
  }
  return results;
}

}  // namespace

Judgement compare_script(Backend& backend, const Ranks& ranks, const Dataflow& alone) {
  Judgement judgement{ReferenceKind::kScript, "the script"};
  auto gradients = gradient_results(ranks, alone);
  if (!gradients) {
    judgement.gaps.push_back({"the gradients", "other tensors get one on a single rank"});
    gradients.emplace();
  }
  std::vector<Piece> ours;
  for (const Result& gradient : *gradients) append_pieces(ours, gradient.pieces);

  const Alignment alignment(ranks, &alone);
  const Dataflow& rank = ranks.front();
  Values values = values_of(backend, ranks);
  std::vector<Result> results;
  for (const Id node : last_whole_values(alignment, std::move(ours), values)) {
    const auto [pieces, theirs] = alignment.outputs(node).front();
    results.push_back({fmt::format("the result of `{}`", spell_operation(rank[node].name)),
                       rank.place(node),
                       pieces,
                       {{&alone, theirs}}});
  }
  std::ranges::move(*gradients, std::back_inserter(results));

  std::vector<Piece> theirs;
  for (const Result& result : results) theirs.push_back(result.terms.front().piece);
  Values expected = values_of(backend, alone);
  expected.execute(theirs);
  for (Result& result : results)
    result.terms.front().numbers = expected[result.terms.front().piece];

  const auto explain = [&](const Result& result, const Match& match) -> Explanation {
    const std::vector<Id>& origins = first_piece(result.pieces).origins;
    const Trail trail = follow_back(origins, match, alignment, values);
    const bool is_gradient = result.gradient_of.has_value();
    std::string reason = reason_to_skip_script(alignment, trail, match, origins, is_gradient);
    if (!reason.empty()) return reason;
    return first_divergence(trail, rank, result, match, ReferenceKind::kScript);
  };
  judge_results(results, values, explain, judgement);
  values.release();
  expected.release();
  return judgement;
}

}  // namespace shardlens::validation
