#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "server/workspace/setup_error.h"

namespace shardlens {

/// A file's bytes. Throws SetupError.
[[nodiscard]] std::string read_file(const std::filesystem::path& path);
/// Nothing when the path is no regular file, or cannot be read.
[[nodiscard]] std::optional<std::string> try_read_file(const std::filesystem::path& path);

/// Replaces or creates a file so that a reader sees the old text or the new, never a part. It
/// writes through a symbolic link and keeps the file's mode. Throws SetupError.
void write_file_atomically(const std::filesystem::path& path, std::string_view text);

/// Absolute and normal, with symbolic links resolved as far as the path exists.
[[nodiscard]] std::filesystem::path resolved(const std::filesystem::path& path);
/// Whether `path` is `folder` or lies under it. Both are resolved.
[[nodiscard]] bool is_within(const std::filesystem::path& path,
                             const std::filesystem::path& folder);

/// With a leading `~/` replaced by the user's home folder.
[[nodiscard]] std::filesystem::path expand_home(std::string_view path);
/// Empty when the variable is not set.
[[nodiscard]] std::string environment_variable(const char* name);

[[nodiscard]] std::string_view without_byte_order_mark(std::string_view text);

}  // namespace shardlens
