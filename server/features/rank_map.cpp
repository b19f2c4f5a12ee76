#include "server/features/rank_map.h"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <set>
#include <stdexcept>
#include <string_view>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace shardlens {
namespace {

bool overlap(const RankAxis& one, const RankAxis& other) {
  return one.stride < std::int64_t{other.stride} * other.size &&
         other.stride < std::int64_t{one.stride} * one.size;
}

/// Those of the widest mesh, and then of other groups: a library may keep its mesh to itself.
std::vector<RankAxis> axes_in(const Trace& trace) {
  std::set<std::vector<int>> with_messages;
  for (const Call& call : trace.calls) {
    const auto& collective = call.collective;
    if (collective && collective->group != kNone &&
        (collective->kind == CollectiveKind::kSend || collective->kind == CollectiveKind::kRecv)) {
      with_messages.insert(trace.groups[collective->group].ranks);
    }
  }
  std::vector<RankAxis> axes;
  const auto add = [&](const Group& group, const std::string& name) {
    std::optional<RankAxis> axis = axis_of(group, name);
    const auto clashes = [&](const RankAxis& other) {
      return other.name == name || overlap(*axis, other);
    };
    if (!axis || axis->size == 1 || name.empty() || std::ranges::any_of(axes, clashes)) return;
    axis->is_pipeline = with_messages.contains(group.ranks);
    axes.push_back(std::move(*axis));
  };
  const auto widest = std::ranges::max_element(trace.meshes, {},
                                               [](const Mesh& mesh) { return mesh.groups.size(); });
  if (widest != trace.meshes.end() && widest->groups.size() > 1) {
    for (std::size_t axis = 0; axis < widest->groups.size(); ++axis) {
      add(trace.groups[widest->groups[axis]], widest->names[axis]);
    }
  }
  // The smallest first, so that the world, or a flattened axis, does not hide its parts.
  std::multimap<std::size_t, const Group*> by_size;
  for (const Group& group : trace.groups) by_size.emplace(group.ranks.size(), &group);
  for (const auto& [size, group] : by_size)
    add(*group, group->label.empty() ? group->name : group->label);
  std::ranges::sort(axes, std::greater(), &RankAxis::stride);
  return axes;
}

std::vector<int> stages_in(const Trace& trace) {
  constexpr std::string_view kPrefix = "stage=";
  std::set<int> stages;
  for (const Region& region : trace.regions) {
    if (region.kind != "annotate" || !region.name.starts_with(kPrefix)) continue;
    const std::string_view digits = std::string_view(region.name).substr(kPrefix.size());
    int stage = 0;
    if (std::from_chars(digits.begin(), digits.end(), stage).ec == std::errc())
      stages.insert(stage);
  }
  return {stages.begin(), stages.end()};
}

/// `from`, moved along the pipeline to where `other` is; `other` itself if no axis is one.
int level_with(const std::vector<RankAxis>& axes, int from, int other) {
  if (std::ranges::none_of(axes, &RankAxis::is_pipeline)) return other;
  for (const RankAxis& axis : axes) {
    if (axis.is_pipeline) from = axis.moved(from, axis.position_of(other));
  }
  return from;
}

}  // namespace

std::optional<RankAxis> axis_of(const Group& group, std::string name) {
  const std::vector<int>& ranks = group.ranks;
  if (ranks.empty() || ranks.front() < 0 || (ranks.size() > 1 && ranks[1] <= ranks[0])) {
    return std::nullopt;
  }
  RankAxis axis{std::move(name), static_cast<int>(ranks.size()),
                ranks.size() > 1 ? ranks[1] - ranks[0] : 1};
  for (int position = 0; position < axis.size; ++position) {
    if (ranks[position] != ranks[0] + (std::int64_t{position} * axis.stride)) return std::nullopt;
  }
  return axis.position_of(ranks[0]) == 0 ? std::optional(std::move(axis)) : std::nullopt;
}

RankMap map_ranks(const Capture& capture) {
  RankMap map;
  for (const auto& [rank, trace] : capture.ranks) {
    if (map.stages.empty()) map.axes = axes_in(*trace);
    map.stages[rank] = stages_in(*trace);
  }
  return map;
}

std::string RankMap::describe_stages(int rank) const {
  for (const auto& [recorded, own] : stages) {
    const bool is_alike =
        stages.contains(rank) ? recorded == rank : level_with(axes, rank, recorded) == rank;
    if (is_alike && !own.empty()) {
      return fmt::format("stage{} {}", own.size() == 1 ? "" : "s", spell_ranks(own));
    }
  }
  return {};
}

std::string RankMap::describe(int rank) const {
  std::vector<std::string> positions;
  for (const RankAxis& axis : axes) {
    positions.push_back(fmt::format("{}={}", axis.name, axis.position_of(rank)));
  }
  std::string text = describe_stages(rank);
  if (positions.size() < 2) return text;
  return fmt::format("{}{}{}", text, text.empty() ? "" : ", ", fmt::join(positions, " "));
}

std::vector<int> RankMap::first_of_each_stage() const {
  std::vector<int> ranks;
  std::set<std::vector<int>> seen;
  for (auto [rank, place] : stages) {
    for (const RankAxis& axis : axes) {
      if (axis.is_pipeline) place.push_back(axis.position_of(rank));
    }
    if (seen.insert(place).second) ranks.push_back(rank);
  }
  return ranks;
}

int RankMap::rank_at(const std::map<std::string, int>& coordinate, int from) const {
  for (const auto& [name, position] : coordinate) {
    const auto axis = std::ranges::find(axes, name, &RankAxis::name);
    if (axis != axes.end()) {
      if (position < 0 || position >= axis->size) {
        throw std::invalid_argument(fmt::format("`{}` goes from 0 to {}", name, axis->size - 1));
      }
      from = axis->moved(from, position);
    } else if (name == "stage") {
      const auto runs_it = std::ranges::find_if(stages, [stage = position](const auto& entry) {
        return std::ranges::count(entry.second, stage) > 0;
      });
      if (runs_it == stages.end()) {
        throw std::invalid_argument(fmt::format("no recorded rank has run stage {}", position));
      }
      from = level_with(axes, from, runs_it->first);
    } else {
      std::string known;
      for (const RankAxis& each : axes) known += (known.empty() ? "; it has " : ", ") + each.name;
      throw std::invalid_argument(fmt::format("the mesh has no axis `{}`{}", name, known));
    }
  }
  return from;
}

std::string spell_ranks(std::span<const int> ranks) {
  std::vector<std::string> runs;
  for (std::size_t first = 0; first < ranks.size();) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (last == first + 1) last = first;
    runs.push_back(first == last ? fmt::to_string(ranks[first])
                                 : fmt::format("{}-{}", ranks[first], ranks[last]));
    first = last + 1;
  }
  return fmt::format("{}", fmt::join(runs, ", "));
}

std::string name_ranks(std::span<const int> ranks) {
  return fmt::format("rank{} {}", ranks.size() == 1 ? "" : "s", spell_ranks(ranks));
}

}  // namespace shardlens
