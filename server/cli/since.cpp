#include "server/cli/since.h"

#include <cstddef>

#include <fmt/format.h>

#include "server/features/changes.h"
#include "server/features/rank_costs.h"
#include "server/features/rank_map.h"

namespace shardlens::cli {
namespace {

Listing changes_on_rank(const TargetOutcome& now, const Capture& before, int rank) {
  if (!before.failures.empty())
    return {{"not compared: in the commit, " + before.failures.front().message}};
  if (!before.ranks.contains(rank)) return {{"not compared: the commit's run did not record it"}};
  const auto figures = [&](const Capture& capture) {
    const Trace& trace = *capture.ranks.at(rank);
    return figures_of(trace, measure_rank(trace, now.configured.settings));
  };
  return list_changes(figures(before), figures(now.capture));
}

}  // namespace

Since::Since(const std::string& revision, const std::vector<TargetOutcome>& targets) {
  for (const TargetOutcome& target : targets)
    commits_.push_back(read_commit(target.root, revision));
}

void Since::apply(std::vector<TargetOutcome>& targets, const TargetOptions& options) const {
  std::vector<TargetOutcome> earlier = targets;
  for (std::size_t index = 0; index < targets.size(); ++index)
    earlier[index].sources = commits_[index].sources;
  options.capture(earlier, Stages{.dynamo = false});
  for (std::size_t index = 0; index < targets.size(); ++index) {
    TargetOutcome& target = targets[index];
    const Commit& commit = commits_[index];
    target.remarks.push_back(fmt::format("compared with the commit {}{}{}", commit.title,
                                         commit.caveat.empty() ? "" : "; ", commit.caveat));
    const auto before = estimate_of(earlier[index].capture, target.configured.settings);
    for (ListingLine& line : list_estimate_changes(before.get(), target.analysis.estimate.get())) {
      target.remarks.push_back(std::move(line.text));
    }
    for (const int rank : map_ranks(target.capture).first_of_each_stage()) {
      for (const ListingLine& line : changes_on_rank(target, earlier[index].capture, rank)) {
        target.remarks.push_back(fmt::format("rank {}: {}", rank, line.text));
      }
    }
  }
}

}  // namespace shardlens::cli
