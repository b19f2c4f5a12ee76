#pragma once

#include <string>

namespace shardlens::lsp {

/// A way out that names options of the command line, with what an editor has in their place.
std::string help_in_editor(std::string help);

}  // namespace shardlens::lsp
