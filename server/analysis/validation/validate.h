#pragma once

#include <string>

#include "server/analysis/validation/backend.h"
#include "server/analysis/validation/report.h"

namespace shardlens::validation {

struct Options {
  int world_size = 1;
  std::string backend = "lockstep";
  std::string device = "cpu";
  bool cuda_graph = false;
  bool has_reference = false;
  bool exported = false;
  std::string pass_name;
};

/// Runs one validation from its start to its end, and returns a trace of facts
/// (docs/protocol.md, "Validation"). Whatever `std::exception` comes up on the way ends it as
/// `kStopped`, with a limit that names it.
Trace validate(Backend& backend, const Options& options);

/// The fields of the fact `execution`.
Fields describe_execution(const Executed& executed, const std::string& graph,
                          const Options& options);

}  // namespace shardlens::validation
