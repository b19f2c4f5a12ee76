#pragma once

#include <map>
#include <string>
#include <string_view>

#include "server/workspace/launcher.h"

namespace shardlens {

using Environment = std::map<std::string, std::string>;

/// This program's own environment.
[[nodiscard]] Environment inherited_environment();

/// Whether a variable only tells shells, terminals, editors and CI jobs apart.
[[nodiscard]] bool is_about_the_session(std::string_view name);
/// Whether any run may depend on a variable without Python's `os.environ` seeing it.
[[nodiscard]] bool is_read_natively(std::string_view name);

/// What must be set before the worker starts, for `spec` to run in it. Runs for which this and the
/// interpreter are equal share a worker.
[[nodiscard]] Environment start_up_variables(const RunSpec& spec);

[[nodiscard]] bool uses_gpus(const RunSpec& spec);

}  // namespace shardlens
