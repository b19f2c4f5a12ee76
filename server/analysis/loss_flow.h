#pragma once

#include <vector>

#include "server/trace/trace.h"

/// How a forward pass ends in its loss.
namespace shardlens {

/// Whether a loss is computed from what an op returns or writes.
bool reaches_a_loss(const Trace& trace, Id op);

/// The root of a backward pass, as a plain multiple of an op's result.
struct ScaledLoss {
  Id op = kNone;
  double factor = 1;
};

/// Those that are single numbers, in order.
std::vector<ScaledLoss> scaled_losses(const Trace& trace);

/// `mean`, or a loss function whose `reduction` is the mean.
bool takes_a_mean(const Call& call);

}  // namespace shardlens
