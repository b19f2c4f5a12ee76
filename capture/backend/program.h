#pragma once

#include <cstdint>
#include <vector>

#include <ATen/core/Tensor.h>

#include "backend/call.h"
#include "backend/exchange.h"
#include "backend/message.h"

namespace shardlens::backend {

/// A block of memory. It starts as `data`, or as zeros.
struct Storage {
  bool accelerated = false;
  at::Tensor data;         ///< Bytes; never changed.
  std::int64_t bytes = 0;  ///< Enough for those, and for all its views.
};

/// A tensor is a window on a storage, so views and in-place ops need no bookkeeping, and ops that
/// only make views need no instruction.
struct View {
  std::int64_t storage = 0;
  c10::ScalarType dtype = c10::kFloat;
  std::int64_t offset = 0;
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;
  bool conjugate = false;
  bool negative = false;
};

struct Instruction {
  enum class Kind : std::uint8_t {
    kCall,        ///< `outputs` take the results; -1 for a result that needs no new storage.
    kCollective,  ///< Sends `inputs`, receives into `outputs`.
    kProbe,       ///< Shows the one input, as probe `index`.
  };

  Kind kind = Kind::kCall;
  std::int64_t index = 0;  ///< Of the call, the collective or the probe.
  std::vector<std::int64_t> inputs;
  std::vector<std::int64_t> outputs;
};

/// One rank's local ops. `shardlens/jobs/validate/backend/program.py` has the same records.
struct Program {
  std::int64_t rank = 0;
  std::vector<Storage> storages;
  std::vector<View> views;
  std::vector<Call> calls;
  std::vector<Collective> collectives;
  std::vector<Instruction> instructions;
};

Program read_program(Message& message);

}  // namespace shardlens::backend
