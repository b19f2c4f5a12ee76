#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "server/analysis/diagnostic.h"
#include "server/analysis/estimate/hardware.h"

namespace shardlens {

/// The network along one mesh axis, as one rank sees it.
struct Link {
  double bandwidth = 50e9;  ///< Bytes a second, in one direction.
  double latency = 10e-6;   ///< Seconds for each hop of a collective.

  bool operator==(const Link&) const = default;
};

/// What the configuration says about judging a capture. A change needs no new run.
struct Settings {
  /// By rule name, in place of the rule's default. An empty value turns the rule off.
  std::map<std::string, std::optional<Severity>, std::less<>> severities;
  std::int64_t memory_budget = 0;  ///< Bytes on one rank; 0 for no budget.
  /// By axis name. Other axes have the links of `hardware`.
  std::map<std::string, Link, std::less<>> links;
  Hardware hardware;

  bool operator==(const Settings&) const = default;
};

}  // namespace shardlens
