#include "server/analysis/overlapping_samples.h"

#include <algorithm>
#include <set>
#include <string>

#include "server/analysis/step_parts.h"
#include "server/analysis/wording.h"

namespace shardlens {
namespace {

std::set<int> ranks_that_sum_with(const Trace& trace) {
  const StepParts parts(trace);
  std::set<Id> groups;
  for (Id op = parts.begin; op < parts.end; ++op) {
    const auto& collective = trace.calls[trace.ops[op].call].collective;
    if (collective && collective->group != kNone && !collective->reduce.empty() &&
        parts.phase_of(op) == Phase::kBackward) {
      groups.insert(collective->group);
    }
  }
  std::set<int> ranks;
  for (const Id group : groups) {
    ranks.insert(trace.groups[group].ranks.begin(), trace.groups[group].ranks.end());
  }
  return ranks;
}

std::vector<const Fact*> facts_of(const Trace& trace, std::string_view kind) {
  std::vector<const Fact*> found;
  for (const Fact& fact : trace.facts) {
    if (fact.kind == kind) found.push_back(&fact);
  }
  return found;
}

bool draws_indices(const Trace& trace) {
  return std::ranges::any_of(trace.ops, [&](const Op& op) {
    const Call& call = trace.calls[op.call];
    return call.kind == Call::Kind::kRandom && op.output_count == 1 &&
           trace.type_of(trace.outputs(op)[0]).shape.size() == 1 &&
           (operator_name(call) == "randint" || operator_name(call) == "multinomial");
  });
}

/// In every call, at least half of the samples are shared.
std::optional<Overlap> by_samples(const Trace& first, const Trace& second) {
  const auto ours = facts_of(first, "samples");
  const auto theirs = facts_of(second, "samples");
  std::optional<Overlap> found;
  for (std::size_t call = 0; ours.size() == theirs.size() && call < ours.size(); ++call) {
    const std::vector<std::string> own = ours[call]->list("hashes");
    const std::vector<std::string> others = theirs[call]->list("hashes");
    const std::set<std::string> distinct(own.begin(), own.end());
    const auto shared = static_cast<std::size_t>(std::ranges::count_if(
        distinct, [&](const auto& one) { return std::ranges::count(others, one) > 0; }));
    if (own == others || distinct.size() < own.size() || 2 * shared < own.size())
      return std::nullopt;
    if (!found) found = Overlap{&first, ours[call], second.rank, shared, own.size()};
  }
  return found && !draws_indices(first) ? found : std::nullopt;
}

/// Each takes its share of another permutation.
std::optional<Overlap> by_seeds(const Trace& first, const Trace& second) {
  const auto ours = facts_of(first, "loader");
  const auto theirs = facts_of(second, "loader");
  for (std::size_t index = 0; ours.size() == theirs.size() && index < ours.size(); ++index) {
    const auto differs = [&](std::string_view field) {
      return ours[index]->text(field) != theirs[index]->text(field);
    };
    if (differs("share") && differs("seed") && !differs("dataset")) {
      return Overlap{&first, ours[index], second.rank};
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Overlap> find_overlap(const std::vector<const Trace*>& ranks) {
  for (const Trace* other : ranks) {
    if (other == ranks.front()) continue;
    std::optional<Overlap> found = by_samples(*ranks.front(), *other);
    if (!found) found = by_seeds(*ranks.front(), *other);
    if (found && ranks_that_sum_with(*ranks.front()).contains(other->rank)) return found;
  }
  return std::nullopt;
}

}  // namespace shardlens
