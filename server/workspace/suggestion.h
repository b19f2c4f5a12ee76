#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace shardlens {

/// "did you mean `world-size`?" when one of `choices` is close to `written`; else a list of them,
/// "the keys are `a`, `b`" for the `plural` "keys".
[[nodiscard]] std::string suggest(std::string_view written, const std::vector<std::string>& choices,
                                  std::string_view plural);

}  // namespace shardlens
