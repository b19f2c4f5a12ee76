#include "server/workspace/files.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <system_error>
#include <utility>

#include <fmt/format.h>
#include <unistd.h>

namespace shardlens {

namespace fs = std::filesystem;

std::string read_file(const fs::path& path) {
  errno = 0;
  if (auto text = try_read_file(path)) return std::move(*text);
  const char* cause = errno == 0 ? "it is not a file" : std::strerror(errno);
  throw SetupError(fmt::format("cannot read {}: {}", path.string(), cause),
                   "check the path and its permissions", {path.string(), {}});
}

std::optional<std::string> try_read_file(const fs::path& path) {
  std::error_code error;
  const auto size = fs::file_size(path, error);
  if (error) return std::nullopt;
  std::ifstream stream(path, std::ios::binary);
  if (!stream) return std::nullopt;
  std::string text(size, '\0');
  stream.read(text.data(), std::ssize(text));
  if (stream.bad()) return std::nullopt;
  text.resize(stream.gcount());
  return text;
}

void write_file_atomically(const fs::path& path, std::string_view text) {
  static std::atomic<unsigned> count = 0;
  const fs::path file = resolved(path);
  const fs::path draft = file.parent_path() / fmt::format(".shardlens-{}-{}", getpid(), count++);
  std::error_code error;
  std::error_code ignored;
  std::ofstream stream(draft, std::ios::binary);
  stream.write(text.data(), std::ssize(text));
  stream.close();
  if (!stream) {
    error.assign(errno == 0 ? EIO : errno, std::generic_category());
  } else {
    const fs::file_status old = fs::status(file, ignored);
    if (fs::is_regular_file(old)) fs::permissions(draft, old.permissions(), ignored);
    if (fs::exists(old) && !fs::is_regular_file(old)) {
      error = std::make_error_code(fs::is_directory(old) ? std::errc::is_a_directory
                                                         : std::errc::invalid_argument);
    } else {
      fs::rename(draft, file, error);
    }
  }
  if (error) {
    fs::remove(draft, ignored);
    throw SetupError(fmt::format("cannot write {}: {}", path.string(), error.message()),
                     "name a file in a folder that exists, may be written and has room");
  }
}

fs::path resolved(const fs::path& path) {
  std::error_code error;
  const fs::path absolute = fs::absolute(path.empty() ? "." : path, error);
  fs::path result = fs::weakly_canonical(absolute, error);
  if (error) result = absolute.lexically_normal();
  return result.has_filename() ? result : result.parent_path();
}

bool is_within(const fs::path& path, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first ==
         folder.end();
}

fs::path expand_home(std::string_view path) {
  const std::string home = environment_variable("HOME");
  if (home.empty() || !path.starts_with("~/")) return path;
  return fs::path(home) / path.substr(2);
}

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string_view without_byte_order_mark(std::string_view text) {
  return text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text;
}

}  // namespace shardlens
