#include "server/cli/destination.h"

#include <string>

#include <fmt/format.h>

#include "server/workspace/setup_error.h"

namespace shardlens::cli {

void check_destination(const std::filesystem::path& file, std::string_view what,
                       std::string_view example) {
  const std::string help = fmt::format("name a file such as `{}`", example);
  if (file.extension() == ".py" || file.extension() == ".toml") {
    throw SetupError(fmt::format("{} would overwrite {}", what, file.string()), help);
  }
  if (file.empty() || std::filesystem::is_directory(file)) {
    throw SetupError(fmt::format("`{}` is not a file's name", file.string()), help);
  }
  const std::filesystem::path folder = std::filesystem::absolute(file).parent_path();
  if (!std::filesystem::is_directory(folder)) {
    throw SetupError(fmt::format("the folder {} does not exist", folder.string()),
                     fmt::format("create it, or write {} elsewhere", what));
  }
}

}  // namespace shardlens::cli
