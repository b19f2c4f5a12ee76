#pragma once

#include <string>
#include <vector>

#include "server/analysis/analysis.h"

namespace shardlens {

/// What a module class costs one rank, summed over its instances with their children.
struct ModuleCost {
  Location location;  ///< Its `def forward` line, in the text that ran.
  std::string class_name;
  std::string path;  ///< Of its first instance.
  int instances = 0;
  std::vector<AxisTraffic> communication;  ///< For each step, by axis and phase; no set-up.
  MemoryUse memory;
  MemoryUse peak;  ///< Of the whole rank, for a root module; else empty.
};

/// The costs of the modules whose `forward` stands in `file`, by position. `analysis` holds the
/// measures of the rank of `trace`.
std::vector<ModuleCost> module_costs(const Trace& trace, const Analysis& analysis,
                                     const Settings& settings, const std::string& file);

struct CostLens {
  std::string title;   ///< A few words.
  std::string detail;  ///< By axis, or by kind of tensor.
};

/// The lenses to show above the module: its communication, if any, and its memory.
std::vector<CostLens> cost_lenses(const ModuleCost& cost, int rank);

}  // namespace shardlens
