#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include "backend/message.h"

namespace shardlens::backend {

/// A collective, whichever of PyTorch's operators asked for it.
struct Collective {
  std::string kind;                 ///< "all_gather", "send"...
  std::vector<std::int64_t> ranks;  ///< In the group's order; for a message, sender and receiver.
  std::string reduce;               ///< "sum", "avg"...; empty when nothing is reduced.
  std::int64_t root = -1;           ///< A position in `ranks`.
  std::int64_t tag = 0;

  bool operator==(const Collective&) const = default;
};

/// One rank's side of a collective. What is split between ranks comes as one tensor for each.
struct Party {
  std::vector<at::Tensor> sends;
  std::vector<at::Tensor> receives;
};

Collective read_collective(Message& message);

/// Fills the `receives` of `parties`, which stand in the order of the collective's ranks and whose
/// `sends` alias none of them. Throws when the parties disagree on a size or a dtype.
void carry_out(const Collective& collective, const std::vector<Party>& parties);

/// Combines tensors of one shape as the reduction `name` does, rounding after each step.
at::Tensor reduce(const std::vector<at::Tensor>& terms, const std::string& name);

}  // namespace shardlens::backend
