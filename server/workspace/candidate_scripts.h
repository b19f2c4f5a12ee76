#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/workspace/configuration.h"

namespace shardlens {

/// A script that could become a target.
struct CandidateScript {
  std::filesystem::path script;  ///< Absolute.
  int world_size = kDefaultWorldSize;
  /// Where the world size was read, such as "its mesh shape"; empty when it is only the default.
  std::string world_size_source;
};

/// The scripts under `root` that start distributed training, sorted by path. It only reads files,
/// and leaves out hidden folders, environments and tests.
[[nodiscard]] std::vector<CandidateScript> find_candidate_scripts(
    const std::filesystem::path& root);

/// Whether `text` looks like a script that starts distributed training.
[[nodiscard]] std::optional<CandidateScript> as_candidate_script(
    const std::filesystem::path& script, std::string_view text);

}  // namespace shardlens
