#pragma once

#include <filesystem>
#include <string_view>

namespace shardlens::cli {

/// Throws SetupError unless `file` can take `what` ("the report"). Called before the run, so that a
/// slip of the hand costs neither time nor a source file. `example` is the option with a good name.
void check_destination(const std::filesystem::path& file, std::string_view what,
                       std::string_view example);

}  // namespace shardlens::cli
