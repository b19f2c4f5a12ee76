#include "server/workspace/inputs.h"

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <optional>
#include <system_error>
#include <utility>

#include <sys/stat.h>

#include "server/syntax/hash.h"
#include "server/workspace/files.h"
#include "server/workspace/worker_environment.h"

namespace shardlens {

namespace {

struct Status {
  bool is_folder = false;
  std::int64_t size = 0;
  std::uint64_t inode = 0;
  std::chrono::nanoseconds changed{};  ///< Unlike the time of modification, no tool can set it.
  std::string link;                    ///< Where the path leads, if it is a symbolic link.
};

std::optional<Status> status_of(const std::string& path) {
  struct stat status{};
  if (lstat(path.c_str(), &status) != 0) return std::nullopt;
  const std::string link = S_ISLNK(status.st_mode) ? resolved(path).string() : "";
  if (!link.empty() && stat(path.c_str(), &status) != 0) return std::nullopt;
#ifdef __APPLE__
  const timespec time = status.st_ctimespec;
#else
  const timespec time = status.st_ctim;
#endif
  return Status{S_ISDIR(status.st_mode), status.st_size, status.st_ino,
                std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec), link};
}

std::uint64_t stamp_of_listing(const std::string& folder, bool only_packages) {
  std::error_code error;
  std::filesystem::directory_iterator entry(folder, error);
  if (error) return 0;
  std::uint64_t sum = 1;
  for (; !error && entry != std::filesystem::directory_iterator(); entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    const bool is_package = name.ends_with(".dist-info") || name.ends_with(".egg-info");
    if (only_packages ? !is_package : name == "__pycache__") continue;
    // A walk learns from the listing alone which entries are files, folders and links.
    std::error_code ignored;
    syntax::Hash hash;
    hash.add(name).add(entry->is_regular_file(ignored)).add(entry->is_directory(ignored));
    sum += hash.add(entry->is_symlink(ignored)).value();
  }
  return sum;
}

std::uint64_t stamp_of(Input::Kind kind, const std::string& path, const Buffers& buffers) {
  if (kind == Input::Kind::kListing || kind == Input::Kind::kPackages) {
    return stamp_of_listing(path, kind == Input::Kind::kPackages);
  }
  if (kind == Input::Kind::kVariable) {
    const char* value = std::getenv(path.c_str());  // NOLINT(concurrency-mt-unsafe)
    return value == nullptr ? 0 : std::hash<std::string_view>{}(value) | 1U;
  }
  if (kind == Input::Kind::kEnvironment) {
    syntax::Hash hash;
    for (const auto& [name, value] : inherited_environment()) {
      if (path == "all" || !is_about_the_session(name)) hash.add(name).add(value);
    }
    return hash.value();
  }
  if (kind == Input::Kind::kSource) {
    const auto text = source_text(path, buffers);
    return text ? std::hash<std::string>{}(*text) | 1U : 0;
  }
  const auto status = status_of(path);
  if (!status) return 0;
  syntax::Hash hash;
  hash.add(status->link);
  if (!status->is_folder) hash.add(status->size).add(status->inode).add(status->changed.count());
  return hash.value();
}

}  // namespace

std::shared_ptr<const std::string> source_text(const std::string& path, const Buffers& buffers) {
  if (const auto buffer = buffers.find(path); buffer != buffers.end()) return buffer->second;
  const auto text = try_read_file(path);
  return text ? std::make_shared<const std::string>(without_byte_order_mark(*text)) : nullptr;
}

Input stamp_input(Input::Kind kind, std::string path, const Buffers& buffers) {
  const std::uint64_t stamp = stamp_of(kind, path, buffers);
  return {kind, std::move(path), stamp};
}

bool is_current(const Input& input, const Buffers& buffers) {
  return stamp_of(input.kind, input.path, buffers) == input.stamp;
}

bool changed_since(const Input& input, std::chrono::system_clock::time_point time) {
  const auto status = status_of(input.path);
  return status && (!status->is_folder || input.kind == Input::Kind::kListing) &&
         status->changed > time.time_since_epoch();
}

}  // namespace shardlens
