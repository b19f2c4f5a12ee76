#pragma once

#include <vector>

#include "server/analysis/estimate/hardware.h"
#include "server/analysis/estimate/kernel.h"
#include "server/analysis/estimate/step.h"

namespace shardlens::estimate {

/// A rank's step with the cost of each op, before anything waits or overlaps.
struct Work {
  Work(const Trace& trace, const Hardware& hardware);

  /// Of an op of the step. That of a collective has only the host's time.
  [[nodiscard]] const Kernel& kernel_of(Id op) const { return kernels[op - step.first]; }

  Step step;
  std::vector<Kernel> kernels;
  bool has_compiled_code = false;
};

}  // namespace shardlens::estimate
