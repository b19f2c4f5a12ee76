#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "protocol/source_range.h"
#include "server/trace/trace.h"

namespace shardlens {

/// Bytes of live tensors on one rank.
struct MemoryUse {
  std::int64_t parameters = 0;  ///< With buffers, and the copies that FSDP gathers.
  std::int64_t gradients = 0;
  std::int64_t optimizer = 0;    ///< Its state.
  std::int64_t activations = 0;  ///< Everything else: inputs, temporaries, communication buffers.

  [[nodiscard]] std::int64_t total() const {
    return parameters + gradients + optimizer + activations;
  }
  bool operator==(const MemoryUse&) const = default;
};

struct MemorySample {
  Id op = 0;  ///< How many ops had begun.
  Phase phase = Phase::kSetup;
  MemoryUse use;
};

/// The tensors on one rank's GPU over time; those on its host if it uses no GPU. The allocator's
/// cache, kernel workspaces and NCCL's buffers are not counted.
struct Memory {
  MemorySample peak;
  Location peak_location;  ///< The expression that ran at the peak.
  /// In order, a few hundred at most: the highest sample of each stretch of ops, so the peak too.
  std::vector<MemorySample> timeline;
  /// By module id, with its children: its own parameters, gradients and optimizer state, and the
  /// activations that its forward pass had left alive when backward began.
  std::vector<MemoryUse> modules;
};

Memory measure_memory(const Trace& trace);

/// "parameters 2 MiB, activations 5 MiB", without the parts that are empty.
std::string spell_parts(const MemoryUse& use);

}  // namespace shardlens
