#pragma once

#include <string>
#include <vector>

namespace shardlens::cli {

/// Carries out `arguments`, which follow the program's name, and returns the exit status. `serve`
/// is the language server, which this layer must not know.
int run_command_line(std::vector<std::string> arguments, int (*serve)());

}  // namespace shardlens::cli
