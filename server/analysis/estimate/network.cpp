#include "server/analysis/estimate/network.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace shardlens::estimate {
namespace {

/// One of NCCL's ways to move bytes along a ring. Latencies are seconds.
struct Protocol {
  double base;
  double link_hop;
  double proxied_hop;  ///< The least that a hop inside a host takes when the ring leaves the host.
  double network_hop;
  double share;  ///< Of the bus bandwidth.
};

constexpr std::array kProtocols = {
    Protocol{6.6e-6, 0.6e-6, 1e-6, 2.7e-6, 0.42},  // LL
    Protocol{14e-6, 1.9e-6, 1e-6, 4e-6, 0.88},     // LL128
    Protocol{8.4e-6, 3.4e-6, 3e-6, 14e-6, 1},      // Simple
};
constexpr double kLinkEfficiency = 0.76;
constexpr double kPairEfficiency = 0.6;  ///< Between two GPUs, NCCL has fewer channels.
constexpr double kNetworkEfficiency = 0.94;
constexpr double kTreeEfficiency = 0.45;  ///< Its bytes a second, as a share of the bus bandwidth.
constexpr double kSwitchLatency = 65e-6;
constexpr double kLinkMessageLatency = 8e-6;
constexpr double kNetworkMessageLatency = 35e-6;

/// How a group lies on the hosts, which hold consecutive ranks.
struct Topology {
  Topology(const CollectiveSummary& collective, const Hardware& hardware)
      : ranks(collective.group_size),
        link((ranks == 2 ? kPairEfficiency : kLinkEfficiency) * hardware.link_bandwidth),
        network(kNetworkEfficiency * hardware.network_bandwidth) {
    const int per_host = hardware.device.per_host;
    const int spanned = (collective.last_rank / per_host) - (collective.first_rank / per_host) + 1;
    crosses_hosts = spanned > 1;
    hosts = std::clamp<double>(spanned, std::ceil(ranks / per_host), ranks);
    const double local = ranks / hosts;
    // Each member in a host brings its network card, and a ring leaves the host through each.
    bus = hosts == 1 ? link : local > 1 ? std::min(link, local * network) : network;
  }

  double ranks;
  double link;
  double network;
  bool crosses_hosts = false;
  double hosts = 1;
  double bus = 0;
};

/// `laps` around the ring, with `bytes` through each link.
double ring_seconds(const Topology& group, double laps, double bytes) {
  double best = std::numeric_limits<double>::infinity();
  for (const Protocol& protocol : kProtocols) {
    const double inner =
        group.hosts > 1 ? std::max(protocol.link_hop, protocol.proxied_hop) : protocol.link_hop;
    const double lap =
        ((group.ranks - group.hosts) * inner) + ((group.hosts - 1) * protocol.network_hop);
    best = std::min(best, protocol.base + (laps * lap) + (bytes / (protocol.share * group.bus)));
  }
  return best;
}

double all_reduce_seconds(const Topology& group, double bytes, const Hardware& hardware) {
  const double moved = 2 * bytes * (group.ranks - 1) / group.ranks;
  double best = ring_seconds(group, 2, moved);
  if (group.hosts > 1) {
    for (const Protocol& protocol : kProtocols) {
      const double depth = (((group.ranks / group.hosts) - 1) * protocol.link_hop) +
                           (std::log2(group.hosts) * protocol.network_hop);
      const double rate = kTreeEfficiency * protocol.share * group.bus;
      best = std::min(best, kNetworkMessageLatency + (2 * depth) + (bytes / rate));
    }
  } else if (group.ranks > 2 && hardware.switch_reduction > 0) {
    best = std::min(
        best, kSwitchLatency + (moved / (hardware.switch_reduction * hardware.link_bandwidth)));
  }
  return best;
}

/// A rank exchanges an equal piece of `bytes` with each member directly.
double direct_seconds(const Topology& group, double bytes) {
  const double local = group.ranks / group.hosts;
  const double piece = bytes / group.ranks;
  return (group.hosts > 1 ? kNetworkMessageLatency : kLinkMessageLatency) +
         std::max(piece * (local - 1) / group.link, piece * (group.ranks - local) / group.network);
}

}  // namespace

double nccl_seconds(const CollectiveSummary& collective, const Hardware& hardware) {
  if (collective.group_size <= 1) return 0;
  const Topology group(collective, hardware);
  const auto bytes = static_cast<double>(collective.bytes);
  switch (collective.kind) {
    case CollectiveKind::kAllGather:
    case CollectiveKind::kReduceScatter:
      return ring_seconds(group, 1, bytes * (group.ranks - 1) / group.ranks);
    case CollectiveKind::kAllReduce:
    case CollectiveKind::kBarrier:
      return all_reduce_seconds(group, bytes, hardware);
    case CollectiveKind::kBroadcast:
    case CollectiveKind::kReduce:
      return ring_seconds(group, 1, bytes);
    case CollectiveKind::kAllToAll:
    case CollectiveKind::kScatter:
    case CollectiveKind::kGather:
      return direct_seconds(group, bytes);
    case CollectiveKind::kSend:
    case CollectiveKind::kRecv:
      return group.crosses_hosts ? kNetworkMessageLatency + (bytes / group.network)
                                 : kLinkMessageLatency + (bytes / group.link);
  }
  return 0;
}

}  // namespace shardlens::estimate
