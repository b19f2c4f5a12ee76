#pragma once

#include <filesystem>

namespace shardlens {

/// Where shardlens keeps what it can make again: `$XDG_CACHE_HOME/shardlens`, else
/// `~/.cache/shardlens`, else a private temporary folder. Creates it. Throws SetupError.
[[nodiscard]] std::filesystem::path cache_folder();

/// Where it keeps the user's answers: `$XDG_STATE_HOME/shardlens`, else `~/.local/state/shardlens`.
/// Does not create it.
[[nodiscard]] std::filesystem::path state_folder();

}  // namespace shardlens
