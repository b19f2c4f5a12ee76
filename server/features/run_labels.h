#pragma once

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

/// Tells apart the different things that one expression of the file `path` held: by the modules
/// that ran it, else by its callers, else by step and phase, else by their order.
RunLabels label_runs(const Trace& trace, std::string_view path,
                     const std::vector<const HeldInstances*>& alternatives);

/// "line 60" in the file `path`, else "model.py:60".
std::string spell_line(const Location& location, std::string_view path);

}  // namespace shardlens
