#pragma once

#include <map>
#include <string>

#include "server/analysis/analysis.h"
#include "server/features/difference.h"
#include "server/features/listing.h"

namespace shardlens {

/// What is compared of one rank's run. It holds no trace.
struct RunFigures {
  TargetBaseline calls;  ///< Those of the training steps.
  std::map<CollectiveKey, Location> locations;
  MemoryUse peak;
  Location peak_location;
  std::string cut_short;  ///< Why the run did not reach its end; empty if it did.
};

/// `analysis` holds the measures of the rank of `trace`.
RunFigures figures_of(const Trace& trace, const Analysis& analysis);

/// What an edit changed in one rank's collectives and memory, or why that cannot be told. Locations
/// are those of `now`.
Listing list_changes(const RunFigures& before, const RunFigures& now);

/// The same for the estimates of the whole step. Nothing unless both runs have one.
Listing list_estimate_changes(const Estimate* before, const Estimate* now);

}  // namespace shardlens
