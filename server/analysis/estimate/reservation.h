#pragma once

#include <cstdint>

#include "server/analysis/estimate/timeline.h"
#include "server/analysis/estimate/work.h"

namespace shardlens::estimate {

/// What a rank takes of its GPU's memory.
struct Reservation {
  /// The allocator's peak. If the rank does not fit, that on a GPU without a limit.
  std::int64_t reserved = 0;
  std::int64_t outside = 0;  ///< The CUDA context and NCCL's buffers, which torch does not count.
  bool fits = true;
  Id failing_op = kNone;  ///< Where it runs out of memory.
  /// In each step the allocator runs out, gives back its cache and goes on, which takes time.
  bool retries = false;
};

/// Replays the rank's allocations: set-up, the recorded steps, the last of them twice more, and
/// what follows the loop.
Reservation reserve_memory(const Work& work, const Timeline& timeline, const Hardware& hardware);

}  // namespace shardlens::estimate
