#pragma once

#include <cstdint>
#include <utility>

#include <ATen/core/Tensor.h>

namespace shardlens::backend {

/// A rank, and the index of one of its probe instructions.
using Probe = std::pair<std::int64_t, std::int64_t>;

/// Takes the values that programs show while they run.
class Probes {
 public:
  virtual ~Probes() = default;

  [[nodiscard]] virtual bool wants(Probe probe) const = 0;
  /// `value` is a contiguous copy.
  virtual void post(Probe probe, at::Tensor value) = 0;
};

}  // namespace shardlens::backend
