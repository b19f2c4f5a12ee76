#pragma once

#include <filesystem>

#include "server/cli/outcome.h"

namespace shardlens::cli {

/// Saves the estimated steps in the Trace Event format, which Perfetto opens: a process for each
/// recorded rank, with a thread for each stream and each group. Throws SetupError.
void write_chrome_trace(const Outcome& outcome, const std::filesystem::path& file);

}  // namespace shardlens::cli
