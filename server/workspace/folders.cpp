#include "server/workspace/folders.h"

#include <system_error>

#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include "server/workspace/files.h"

namespace shardlens {

namespace fs = std::filesystem;

namespace {

/// Empty when the user has no home.
fs::path user_folder(const char* variable, const char* under_home) {
  if (const fs::path named = environment_variable(variable); named.is_absolute()) {
    return named / "shardlens";
  }
  const fs::path home = environment_variable("HOME");
  return home.is_absolute() ? home / under_home / "shardlens" : fs::path();
}

/// Code is run from this folder, so one that another user made will not do.
bool claim(const fs::path& folder) {
  if (folder.empty()) return false;
  std::error_code ignored;
  fs::create_directories(folder.parent_path(), ignored);
  mkdir(folder.c_str(), S_IRWXU);
  struct stat status{};
  return lstat(folder.c_str(), &status) == 0 && status.st_uid == geteuid() &&
         fs::is_directory(folder, ignored) && access(folder.c_str(), W_OK) == 0;
}

}  // namespace

fs::path cache_folder() {
  const fs::path preferred = user_folder("XDG_CACHE_HOME", ".cache");
  if (claim(preferred)) return resolved(preferred);
  std::error_code error;
  const fs::path temporary =
      fs::temp_directory_path(error) / fmt::format("shardlens-cache-{}", geteuid());
  if (!error && claim(temporary)) return resolved(temporary);
  throw SetupError(fmt::format("cannot create the cache folder {}",
                               (preferred.empty() ? temporary : preferred).string()),
                   "set XDG_CACHE_HOME to a folder that you may write");
}

fs::path state_folder() { return user_folder("XDG_STATE_HOME", ".local/state"); }

}  // namespace shardlens
