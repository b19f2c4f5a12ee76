#pragma once

#include <memory>
#include <vector>

#include "server/analysis/collectives.h"
#include "server/analysis/cost.h"
#include "server/analysis/diagnostic.h"
#include "server/analysis/memory.h"
#include "server/analysis/settings.h"
#include "server/analysis/variance/variations.h"
#include "server/trace/capture.h"

namespace shardlens {

struct Estimate;

/// All verdicts on one capture. Collectives, cost and memory are rank 0's, and empty without it.
struct Analysis {
  /// Merged over layers and ranks, worst first and then by place, with the settings' severities
  /// and the sources' suppressions applied. `Capture::failures` are not among them.
  std::vector<Diagnostic> diagnostics;
  std::vector<CollectiveSummary> collectives;
  Cost cost;
  Memory memory;
  std::shared_ptr<const Estimate> estimate;  ///< Of all ranks; null if there is no whole step.
  Variations variations;
  /// Every stage has run, and shardlens cut none short: no failure, no limit of the simulation.
  /// A script that raises its own error is complete.
  bool complete = false;
};

/// Judges a capture, finished or not: a rule that lacks what it needs is silent. Pure, safe on any
/// thread, and near-linear in the size of the traces.
Analysis analyze(const Capture& capture, const Settings& settings);

/// Adds a finding made elsewhere, with its rule's configured severity, keeping the order. Does
/// nothing when the rule is off.
void add_diagnostic(std::vector<Diagnostic>& diagnostics, Diagnostic diagnostic,
                    const Settings& settings);

}  // namespace shardlens
