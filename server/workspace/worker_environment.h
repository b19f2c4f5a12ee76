#pragma once

#include <map>
#include <string>

#include "server/workspace/launcher.h"

namespace shardlens {

using Environment = std::map<std::string, std::string>;

/// This program's own environment.
[[nodiscard]] Environment inherited_environment();

/// What must be set before the worker starts, for `spec` to run in it. Runs for which this and the
/// interpreter are equal share a worker.
[[nodiscard]] Environment start_up_variables(const RunSpec& spec);

[[nodiscard]] bool uses_gpus(const RunSpec& spec);

}  // namespace shardlens
