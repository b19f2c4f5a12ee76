#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/analysis/graph/draft.h"

namespace shardlens::graph {

/// By tensor, what the user's code calls it: the variable that it is assigned to, else the module
/// that returns it, else a function's parameter. Empty when it has no such name.
std::vector<std::string> names_in_source(const Draft& draft);

/// "mm" for "aten.mm.default".
std::string_view operator_stem(std::string_view call_name);

}  // namespace shardlens::graph
