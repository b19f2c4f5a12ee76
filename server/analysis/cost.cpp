#include "server/analysis/cost.h"

#include <algorithm>
#include <bit>
#include <map>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/analysis/estimate/network.h"
#include "server/analysis/wording.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

struct Route {
  std::int64_t bytes = 0;  ///< Through the busiest link.
  int hops = 0;
};

Route route_of(const CollectiveSummary& collective) {
  const int ranks = collective.group_size;
  if (ranks <= 1) {
    return {};
  }
  const std::int64_t others = collective.bytes - (collective.bytes / ranks);
  const auto tree = static_cast<int>(std::bit_width(static_cast<unsigned>(ranks - 1)));
  switch (collective.kind) {
    case CollectiveKind::kAllReduce:
      return {2 * others, 2 * (ranks - 1)};
    case CollectiveKind::kAllGather:
    case CollectiveKind::kReduceScatter:
      return {others, ranks - 1};
    case CollectiveKind::kAllToAll:  // Its size is what one rank sends.
    case CollectiveKind::kScatter:
    case CollectiveKind::kGather:
      return {others, 1};
    case CollectiveKind::kBroadcast:
    case CollectiveKind::kReduce:
      return {collective.bytes, tree};
    case CollectiveKind::kSend:
    case CollectiveKind::kRecv:
      return {collective.bytes, 1};
    case CollectiveKind::kBarrier:
      return {0, 2 * tree};
  }
  return {};
}

}  // namespace

Traffic& Traffic::operator+=(const Traffic& other) {
  count += other.count;
  bytes += other.bytes;
  moved += other.moved;
  seconds += other.seconds;
  return *this;
}

Traffic traffic_of(const CollectiveSummary& collective, const Settings& settings) {
  auto configured = settings.links.find(collective.axis);
  if (configured == settings.links.end()) configured = settings.links.find(collective.bare_axis);
  const Route route = route_of(collective);
  const auto over = [&](const Link& link) {
    return (route.hops * link.latency) + (static_cast<double>(route.bytes) / link.bandwidth);
  };
  const double seconds = configured == settings.links.end()
                             ? estimate::nccl_seconds(collective, settings.hardware)
                             : over(configured->second);
  return {.count = collective.count,
          .bytes = collective.count * collective.bytes,
          .moved = collective.count * route.bytes,
          .seconds = static_cast<double>(collective.count) * seconds};
}

Cost estimate_cost(std::span<const CollectiveSummary> collectives, int steps,
                   const Settings& settings) {
  Cost cost{.steps = steps};
  std::map<std::pair<std::string, Phase>, Traffic> rows;
  for (const CollectiveSummary& collective : collectives) {
    if (collective.after_loop) {
      continue;
    }
    const Traffic traffic = traffic_of(collective, settings);
    rows[{collective.axis, collective.phase}] += traffic;
    if (collective.is_in_step()) {
      cost.total += traffic;
    }
  }
  for (const auto& [key, traffic] : rows) {
    cost.rows.push_back({key.first, key.second, traffic});
  }
  return cost;
}

std::vector<std::string> spell_traffic_by_axis(const Cost& cost) {
  std::map<std::string, std::pair<std::vector<std::string>, double>> axes;
  for (const AxisTraffic& row : cost.rows) {
    if (row.phase != Phase::kSetup && row.traffic.moved > 0) {
      auto& [amounts, seconds] = axes[row.axis];
      amounts.push_back(
          fmt::format("{} {}", spell_bytes(row.traffic.moved / cost.steps), spell(row.phase)));
      seconds += row.traffic.seconds / cost.steps;
    }
  }
  std::vector<std::string> lines;
  for (const auto& [axis, traffic] : axes) {
    lines.push_back(fmt::format("{}: moves {} a step, about {}", axis,
                                fmt::join(traffic.first, ", "), spell_seconds(traffic.second)));
  }
  return lines;
}

}  // namespace shardlens
