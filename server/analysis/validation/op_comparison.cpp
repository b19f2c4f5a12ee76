#include "server/analysis/validation/op_comparison.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/validation/operators.h"
#include "server/analysis/wording.h"

namespace shardlens::validation {
namespace {

std::string_view name_of_check(const Dataflow& rank, const RankCheck& check) {
  const bool is_write = check.kind == RankCheck::Kind::kWriteThroughView;
  return is_write ? "a write through a view" : rank[check.node].name;
}

std::string quoted_operation(std::string_view name) {
  return fmt::format("`{}`", spell_operation(name));
}

std::string cause_of(RankCheck::Kind kind) {
  if (kind == RankCheck::Kind::kRead) return "read";
  return kind == RankCheck::Kind::kWriteThroughView ? "lost_write" : "";
}

std::string spell_obstacle(const Measurement& measurement) {
  switch (measurement.obstacle) {
    case Measurement::Obstacle::kNone:
      break;
    case Measurement::Obstacle::kUndeclaredDiffers:
      return "an operand that is no DTensor differs between ranks";
    case Measurement::Obstacle::kUndecided:
      return "its result is not a number, or no larger than its rounding error";
    case Measurement::Obstacle::kOtherShape:
      return "its result has another shape on full tensors";
    case Measurement::Obstacle::kRefused:
      return "on full tensors it raises: " + first_line(measurement.refusal);
  }
  return "";
}

}  // namespace

OpComparison::OpComparison(const Ranks& ranks) : ranks_(ranks) {
  // The ranks of a mesh run the same op equally often at the same place.
  using Key = std::tuple<std::vector<int>, std::string_view, std::string_view, Phase>;
  using ByRank = std::map<int, std::vector<const RankCheck*>>;
  std::vector<std::vector<RankCheck>> all;
  for (const Dataflow& rank : ranks) all.push_back(rank_checks(rank));
  std::map<Key, std::size_t> positions;
  std::vector<ByRank> groups;
  for (const Dataflow& rank : ranks) {
    for (const RankCheck& check : all[rank.rank()]) {
      const Context& context = rank.context(check.node);
      const Key key{check.operands.front().sharding.ranks, name_of_check(rank, check),
                    rank.stack_key(context.frame), context.phase};
      const auto [entry, is_new] = positions.try_emplace(key, groups.size());
      if (is_new) groups.emplace_back();
      groups[entry->second][rank.rank()].push_back(&check);
    }
  }
  for (ByRank& group : groups) {
    const Dataflow& rank = ranks[group.begin()->first];
    const RankCheck& first = *group.begin()->second.front();
    const std::size_t count = group.begin()->second.size();
    const std::vector<int>& mesh = first.operands.front().sharding.ranks;
    if (std::ranges::any_of(mesh, [&](int member) { return group[member].size() != count; })) {
      gaps_.push_back({quoted_operation(name_of_check(rank, first)),
                       "it does not run equally often on all ranks of its mesh",
                       rank.place(first.node), true});
      continue;
    }
    for (std::size_t index = 0; index < count; ++index) {
      std::vector<const RankCheck*> sides;
      for (const int member : mesh) sides.push_back(group[member][index]);
      join(sides);
    }
  }
}

void OpComparison::join(const std::vector<const RankCheck*>& sides) {
  const RankCheck& first = *sides.front();
  const std::vector<int>& mesh = first.operands.front().sharding.ranks;
  const Dataflow& rank = ranks_.at(mesh.front());
  Site site{.name = std::string(name_of_check(rank, first)),
            .kind = first.kind,
            .place = rank.place(first.node),
            .order = first.node,
            .obstacle = first.obstacle};
  for (std::size_t index = 1; index < sides.size(); ++index) {
    const RankCheck& side = *sides[index];
    const auto sharding = &RankCheck::Operand::sharding;
    if (!std::ranges::equal(side.operands, first.operands, {}, sharding, sharding)) {
      gaps_.push_back({quoted_operation(site.name), "the ranks disagree on its shape or placements",
                       site.place});
      return;
    }
    if (first.call != kNone &&
        (side.call == kNone || !same_arguments(rank.trace().calls[first.call],
                                               ranks_.at(mesh[index]).trace().calls[side.call]))) {
      site.obstacle = "its arguments differ between ranks";
    }
  }

  Check check{.program = rank.recording().program, .call = first.call};
  if (first.call != kNone) check.epsilon = gpu_epsilon(rank.recording(), *rank[first.node].call);
  for (std::size_t position = 0; position < first.operands.size(); ++position) {
    const RankCheck::Operand& own = first.operands[position];
    if (own.sharding.ranks != mesh) {
      site.obstacle = "its operands lie on several meshes";
      continue;
    }
    Check::Operand operand{own.sharding.axes, {}, own.source, own.declared};
    std::vector<Shape> shapes;
    for (const RankCheck* side : sides) {
      operand.probes.push_back(side->operands[position].piece.probe);
      shapes.push_back(side->operands[position].piece.local->shape);
    }
    if (assembled_shape(operand.axes, shapes) != own.sharding.shape) {
      site.obstacle = "its shards do not add up to the shape " + spell_shape(own.sharding.shape);
      continue;
    }
    (position < first.input_count ? check.inputs : check.outputs).push_back(std::move(operand));
    site.shardings.push_back(own.sharding);
  }
  if (site.shardings.empty()) {
    gaps_.push_back({quoted_operation(site.name) + " by itself", site.obstacle, site.place, true});
    return;
  }
  if (!site.obstacle.empty()) {
    check.call = kNone;
    for (Check::Operand& output : check.outputs) output.source = -1;
  }
  checks_.push_back(std::move(check));
  sites_.push_back(std::move(site));
}

std::optional<Divergence> OpComparison::first_divergence(
    const std::vector<Measurement>& measurements, bool replicas_only) const {
  std::optional<std::size_t> first;
  for (std::size_t index = 0; index < sites_.size(); ++index) {
    const Measurement& measured = measurements.at(index);
    const bool differs = !replicas_only && measured.result && measured.result->differs();
    if ((measured.unequal || differs) && (!first || sites_[index].order < sites_[*first].order)) {
      first = index;
    }
  }
  if (!first) return std::nullopt;
  const Site& site = sites_[*first];
  const Measurement& measured = measurements[*first];
  const Sharding& sharding = site.shardings.at(measured.operand);
  if (const auto& unequal = measured.unequal) {
    const Fields details = {{"axis", sharding.axis_names.at(unequal->axis)},
                            {"other_rank", static_cast<double>(sharding.ranks.at(unequal->first))},
                            {"cause", measured.operand > 0 ? cause_of(site.kind) : ""}};
    const int rank = sharding.ranks.at(unequal->piece);
    return Divergence{"replicas", site.place, rank, unequal->comparison, site.name, details};
  }
  const int rank = sharding.owner(measured.result->element);
  const Fields details = {{"cause", cause_of(site.kind)}};
  return Divergence{"operations", site.place, rank, *measured.result, site.name, details};
}

std::vector<Gap> OpComparison::summarize(const std::vector<Measurement>& measurements,
                                         Report& report) const {
  double replicated = 0;
  double replica_error = 0;
  double results = 0;
  double result_error = 0;
  std::vector<Gap> gaps = gaps_;
  for (std::size_t index = 0; index < sites_.size(); ++index) {
    const Measurement& measured = measurements.at(index);
    const Site& site = sites_[index];
    replicated += measured.replicated_values;
    replica_error = std::max(replica_error, measured.replica_error);
    if (measured.result) {
      ++results;
      result_error = std::max(result_error, measured.result->error);
    }
    const std::string reason = site.obstacle.empty() ? spell_obstacle(measured) : site.obstacle;
    if (!reason.empty()) {
      gaps.push_back({quoted_operation(site.name) + " by itself", reason, site.place, true});
    }
  }
  const auto tell = [&report](const std::string& name, double values, double error) {
    if (values > 0)
      report.add("compared", {{"oracle", name}, {"values", values}, {"error", error}});
  };
  tell("replicas", replicated, replica_error);
  tell("operations", results, result_error);
  std::set<std::pair<std::string, std::string>> told;
  std::erase_if(gaps,
                [&](const Gap& gap) { return !told.emplace(gap.subject, gap.reason).second; });
  return gaps;
}

}  // namespace shardlens::validation
