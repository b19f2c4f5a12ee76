#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/analysis/estimate/attribution.h"
#include "server/analysis/estimate/batch.h"
#include "server/analysis/estimate/reservation.h"
#include "server/analysis/estimate/timeline.h"

namespace shardlens {

class Evidence;

/// The step of one recorded rank. Its ids are those of that rank's trace.
struct RankEstimate {
  estimate::Timeline timeline;
  estimate::Shares shares;
  estimate::Reservation reservation;
  std::int64_t peak_memory = 0;  ///< Of its live tensors.
  double exposed_seconds = 0;    ///< In which it only communicates, or waits for other ranks.
};

/// How a training step would run on the configured hardware. It holds no trace.
struct Estimate {
  Hardware hardware;
  std::map<int, RankEstimate> ranks;
  double step_seconds = 0;  ///< Of the slowest rank.
  double mfu = 0;           ///< From 0 to 1, on average over the recorded ranks.
  /// For each GPU; 0 when not known.
  double samples_per_second = 0, tokens_per_second = 0;
  estimate::GlobalBatch batch;

  int fullest_rank = 0;    ///< The first that does not fit; else the one that reserves most.
  Location out_of_memory;  ///< Where that rank fails, if it does.

  int rank = 0;  ///< The one with the highest peak. The next four fields are about it.
  std::array<double, estimate::kKernelKindNames.size()> kernel_seconds{};
  std::vector<estimate::LineCost> lines;
  std::vector<estimate::ModuleMemory> modules;
  std::vector<estimate::TensorGroup> tensors;

  /// The operators without a cost model, which were charged for their memory traffic only.
  std::vector<std::string> unknown_operators;
  /// What else to know before trusting the figures, a line each.
  std::vector<std::string> caveats;

  [[nodiscard]] const estimate::Reservation& reservation() const {
    return ranks.at(fullest_rank).reservation;
  }
};

/// Null until all ranks have ended, and when one has not run a whole step or the ranks hang.
std::shared_ptr<const Estimate> estimate_step(const Evidence& evidence);

/// "1.4 s a step, MFU 38%, 80 ms of exposed communication".
std::string spell_speed(const Estimate& estimate);
/// "5762", "0.703".
std::string spell_rate(double rate);
/// "no cost model for `triton.scale`: only memory traffic is counted".
std::string spell_unknown_operators(const std::vector<std::string>& names);
/// "fits: 49.6 GiB reserved and 1.1 GiB for CUDA and NCCL, of 79.1 GiB".
std::string spell_fit(const Estimate& estimate);

}  // namespace shardlens
