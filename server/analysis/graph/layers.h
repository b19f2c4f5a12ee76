#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/trace/trace.h"

namespace shardlens::graph {

/// Whether a path ends in an index, as "blocks.3" does.
bool is_numbered(std::string_view path);

/// The text with "#" for each number, which repeated layers have in common.
std::string without_numbers(std::string_view text);

/// By module: the innermost layer that it is or lies in, else kNone. A layer is a numbered module
/// that has children or is the user's own. Of modules with the same path, in different models, the
/// first stands for all.
std::vector<Id> find_layers(const Trace& trace);

}  // namespace shardlens::graph
