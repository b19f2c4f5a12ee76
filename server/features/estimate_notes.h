#pragma once

#include <string>
#include <vector>

#include "protocol/source_range.h"

/// What the editor says of an estimate, on the source that ran.
namespace shardlens {

struct Estimate;

/// For the hover of an expression, over all its runs in a step and with what it calls: "estimate
/// for h100: 12 ms forward, 25 ms backward (3% of the step); 2 GiB held at the peak". Empty if it
/// costs the rank nothing.
std::string expression_estimate(const Estimate& estimate, int rank, const Location& expression);

struct EstimateLens {
  Location location;  ///< A module's `def forward` line.
  std::string title;  ///< A few words.
  std::string detail;
};

/// For the modules of a file, by position. That of a top-level module tells the whole step.
std::vector<EstimateLens> estimate_lenses(const Estimate& estimate, int rank,
                                          const std::string& file);

}  // namespace shardlens
