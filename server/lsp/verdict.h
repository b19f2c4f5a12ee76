#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "server/analysis/analysis.h"
#include "server/features/rank_map.h"
#include "server/lsp/provenance.h"

namespace shardlens::lsp {

/// The code of a diagnostic that says why shardlens could not do its job. It is no rule.
inline constexpr std::string_view kCaptureFailure = "capture-failure";

/// All that the analysis says of one update of a capture. It holds no trace.
struct Verdict {
  std::shared_ptr<const Provenance> provenance;
  /// The findings, then the capture's failures.
  std::vector<Diagnostic> diagnostics;
  Variations variations;
  std::shared_ptr<const Estimate> estimate;  ///< Null until all ranks have run a whole step.
  RankMap ranks;
  /// One line on why the script did not reach its end; empty if it did, or still may.
  std::string trouble;

  Trace::Ending ending = Trace::Ending::kNotYet;  ///< Of rank 0.
  std::set<int> ended_ranks;
  bool dynamo_ended = false;
  bool finished = false;
};

/// Slow. `home` is where a diagnostic without a place goes; `earlier` may be null.
Verdict judge(const Capture& capture, std::uint64_t generation, const Settings& settings,
              const Location& home, const Provenance* earlier);

Diagnostic diagnostic_of(const CaptureFailure& failure);

}  // namespace shardlens::lsp
