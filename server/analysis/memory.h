#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "protocol/source_range.h"
#include "server/trace/trace.h"

namespace shardlens {

/// Bytes of live tensors on one rank.
struct MemoryUse {
  std::int64_t parameters = 0;   ///< With modules' buffers, and gathered or cast copies.
  std::int64_t gradients = 0;    ///< Likewise with their copies.
  std::int64_t optimizer = 0;    ///< Its state.
  std::int64_t activations = 0;  ///< Everything else: inputs, saved tensors and temporaries.
  std::int64_t buffers = 0;      ///< DDP's and FSDP's own, and the temporaries of the update.

  [[nodiscard]] std::int64_t total() const {
    return parameters + gradients + optimizer + activations + buffers;
  }
  bool operator==(const MemoryUse&) const = default;
};

/// The part of `MemoryUse` that something counts towards; null for what takes no memory.
using MemoryPart = std::int64_t MemoryUse::*;

inline constexpr std::array<MemoryPart, 5> kMemoryParts = {
    &MemoryUse::parameters, &MemoryUse::gradients, &MemoryUse::optimizer, &MemoryUse::activations,
    &MemoryUse::buffers};

struct LiveTensor {
  Id value = kNone;  ///< The first on its storage.
  MemoryPart part = nullptr;
  std::int64_t bytes = 0;  ///< Of the storage.
  Id frame = kNone;        ///< Where it was made.
  Id module = kNone;       ///< That of its parameter, else that which made it.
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

/// What is alive when `op` has its results.
std::vector<LiveTensor> tensors_at(const Trace& trace, Id op);

/// By storage.
std::vector<MemoryPart> classify_storages(const Trace& trace);

/// "optimizer state".
std::string_view spell(MemoryPart part);
/// "parameters 2 MiB, activations 5 MiB", without the parts that are empty.
std::string spell_parts(const MemoryUse& use);

}  // namespace shardlens
