#pragma once

#include <filesystem>
#include <string>

#include "server/workspace/inputs.h"

namespace shardlens {

/// How a Git commit differs from the files on disk.
struct Commit {
  std::string title;  ///< "3f2a1c9 Shard the norm".
  Buffers sources;    ///< Its text of the Python files that have changed since.
  /// Names the other changed files, which a run reads as they are now. Empty without any.
  std::string caveat;
};

/// Asks `git`, in the checkout around `folder`. Throws SetupError.
[[nodiscard]] Commit read_commit(const std::filesystem::path& folder, const std::string& revision);

}  // namespace shardlens
