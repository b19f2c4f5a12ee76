#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "server/workspace/configuration.h"

/// Changes to the targets in a configuration's file. The rest of the file stays as it was, byte for
/// byte. Each throws SetupError, and has then changed nothing.
namespace shardlens {

/// Adds a target at the end of the configuration's file, or of a new `shardlens.toml` in its root,
/// and returns the configuration as it then is: the new target is its last, with a name that no
/// other has.
[[nodiscard]] Configuration append_target(const Configuration& configuration,
                                          const std::filesystem::path& script, int world_size,
                                          const std::vector<std::string>& args = {});

void change_target(const std::filesystem::path& file, const std::string& name, int world_size,
                   const std::vector<std::string>& args);

void remove_target(const std::filesystem::path& file, const std::string& name);

}  // namespace shardlens
