#pragma once

#include <span>

#include "server/analysis/estimate/hardware.h"
#include "server/analysis/estimate/kernel.h"
#include "server/analysis/estimate/operators.h"
#include "server/analysis/estimate/step.h"

namespace shardlens::estimate {

/// Turns the eager kernels of what the script compiles into those of Inductor. Between two library
/// calls, the ops that it generates read each tensor once, and write only what is needed outside.
/// `operators` are by call, and `kernels` by op from the step's first. Returns whether the step has
/// compiled code.
bool fuse_compiled_regions(const Step& step, std::span<const Operator> operators,
                           const Hardware& hardware, std::span<Kernel> kernels);

}  // namespace shardlens::estimate
