#pragma once

#include <optional>

#include "server/analysis/estimate/hardware.h"
#include "server/analysis/estimate/kernel.h"
#include "server/analysis/estimate/operators.h"
#include "server/analysis/estimate/step.h"

namespace shardlens::estimate {

/// The kernel of a matrix product, a convolution or attention, without its launch and its host's
/// time. None for another operator, or when the operands are not what its family takes.
std::optional<Kernel> arithmetic_kernel(const Step& step, const Op& op, Operator what,
                                        const Hardware& hardware);

}  // namespace shardlens::estimate
