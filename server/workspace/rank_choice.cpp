#include "server/workspace/rank_choice.h"

#include <cstddef>
#include <string>
#include <vector>

namespace shardlens {

namespace {

constexpr std::size_t kMaxStages = 64;
constexpr std::size_t kMostRanks = 80;

bool names_a_pipeline(const std::string& axis) {
  return axis == "pp" || axis.starts_with("pp_") || axis.starts_with("pipe") || axis == "stage";
}

}  // namespace

std::set<int> ranks_that_can_differ(const Trace& trace, int world_size) {
  std::set<int> ranks = {0, world_size - 1};
  for (int rank = 0; world_size <= kAllRanksUpTo && rank < world_size; ++rank) ranks.insert(rank);

  const auto add_stages = [&](const Group& group) {
    if (group.ranks.size() <= kMaxStages) ranks.insert(group.ranks.begin(), group.ranks.end());
  };
  for (const Group& group : trace.groups) {
    if (group.ranks.empty()) continue;
    ranks.insert({group.ranks.front(), group.ranks.back()});
    if (names_a_pipeline(group.name) || names_a_pipeline(group.label)) add_stages(group);
  }
  for (const Call& call : trace.calls) {
    if (!call.collective || call.collective->group == kNone) continue;
    const CollectiveKind kind = call.collective->kind;
    if (kind != CollectiveKind::kSend && kind != CollectiveKind::kRecv) continue;
    ranks.insert(call.collective->peer);
    add_stages(trace.groups[call.collective->group]);
  }
  std::erase_if(ranks, [&](int rank) { return rank < 0 || rank >= world_size; });
  return ranks;
}

std::set<int> ranks_lacking(const Trace& trace) {
  std::set<int> ranks;
  for (const Fact& fact : trace.facts) {
    if (fact.kind != "lacking") continue;
    for (const std::string& rank : fact.list("ranks")) ranks.insert(std::stoi(rank));
  }
  return ranks;
}

std::set<int> ranks_together(const Trace& alone, const Stages& stages, int world_size) {
  std::set<int> ranks = ranks_lacking(alone);
  ranks.insert(stages.ranks.begin(), stages.ranks.end());
  ranks.insert(0);
  const bool read_made_up = alone.has_fact("made_up_read");
  if (stages.other_ranks || ranks.size() > 1 || (read_made_up && world_size <= kAllRanksUpTo)) {
    ranks.merge(ranks_that_can_differ(alone, world_size));
  }
  return ranks;
}

std::set<int> ranks_to_add(const RunSpec& spec, const RunResult& result) {
  std::set<int> ranks = result.trace ? ranks_lacking(*result.trace) : std::set<int>();
  for (const RunResult& other : result.others) {
    if (other.trace) ranks.merge(ranks_lacking(*other.trace));
  }
  return spec.ranks.size() + ranks.size() <= kMostRanks ? ranks : std::set<int>();
}

std::set<int> ranks_overlooked(const RunSpec& spec, const RunResult& result) {
  if (!result.trace) return {};
  std::set<int> ranks = ranks_that_can_differ(*result.trace, spec.target.world_size);
  for (const int rank : spec.ranks) ranks.erase(rank);
  return ranks;
}

}  // namespace shardlens
