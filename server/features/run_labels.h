#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "server/features/expression_index.h"

/// Words for when and where an expression ran.
namespace shardlens {

/// "blocks.0 to blocks.31", "blocks.0, blocks.2 and 14 more". A root is named by its class.
std::string spell_modules(const Trace& trace, const std::vector<Id>& modules);

struct RunLabels {
  std::string common;  ///< The modules that each of them ran in, if several and the same.
  std::vector<std::string> each;  ///< What tells each from the others; empty for a single one.
};

/// The line, from 1, on which a place of the text that ran stands now.
using LineNow = std::function<int(const Location&)>;

/// Names places for a reader of the file `path`: "line 60", or "model.py:60" in another file.
struct LineSpeller {
  std::string_view path;
  LineNow line_now;  ///< Empty when no text has changed.

  [[nodiscard]] std::string operator()(const Location& location) const;
};

/// Tells apart the different things that one expression held: by the modules that ran it, else by
/// its callers, else by step and phase, else by the parameters that they are, else by their order.
RunLabels label_runs(const Trace& trace, const LineSpeller& spell_line,
                     const std::vector<const HeldInstances*>& alternatives);

}  // namespace shardlens
