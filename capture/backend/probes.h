#pragma once

#include <cstdint>

#include <ATen/core/Tensor.h>

namespace shardlens::backend {

/// The index of a probe instruction. No two ranks have the same.
using Probe = std::int64_t;

/// Takes the values that programs show while they run.
class Probes {
 public:
  virtual ~Probes() = default;

  /// `value` is a contiguous copy.
  virtual void post(Probe probe, at::Tensor value) = 0;
};

}  // namespace shardlens::backend
