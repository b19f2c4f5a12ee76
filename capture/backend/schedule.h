#pragma once

#include <vector>

#include "backend/interpreter.h"

namespace shardlens::backend {

/// Runs all ranks to their end in this thread; `ranks[i]` is rank `i`. A send never blocks. Throws,
/// instead of hanging, when the ranks disagree on their collectives.
void run_in_lockstep(std::vector<Interpreter>& ranks);

/// Runs one rank to its end. Its collectives go to the operator `shardlens_host::communicate`,
/// which Python implements with Gloo or NCCL.
void run_with_process_groups(Interpreter& rank);

}  // namespace shardlens::backend
