#pragma once

#include <optional>
#include <string>

#include "server/analysis/sources.h"

namespace shardlens {

/// An `if` of which one way does nothing with other ranks.
struct Skip {
  std::string file;
  TextRange deciding;  ///< From the statement that has the value to the condition's end.
  TextRange condition;
  TextRange guarded;  ///< The `if`, or what that way jumps over.
};

/// What a value that Python reads decides: at once, through a name that is bound only there, or
/// in a caller that it is returned to.
[[nodiscard]] std::optional<Skip> skip_decided_by(const Trace& trace, const Op& read,
                                                  const Sources& sources);

}  // namespace shardlens
