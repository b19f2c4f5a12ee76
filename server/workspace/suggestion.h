#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardlens {

/// The one of `choices` that `written` is probably a slip for; empty when none is close.
[[nodiscard]] std::string nearest_choice(std::string_view written,
                                         std::span<const std::string> choices);

/// "did you mean `world-size`?" when one of `choices` is close to `written`; else a list of them,
/// "the keys are `a`, `b`" for the `plural` "keys".
[[nodiscard]] std::string suggest(std::string_view written, const std::vector<std::string>& choices,
                                  std::string_view plural);

/// The help for an absolute path that does not exist: the name on disk that its first missing part
/// resembles, else `otherwise`.
[[nodiscard]] std::string suggest_path(const std::filesystem::path& missing, std::string otherwise);

}  // namespace shardlens
