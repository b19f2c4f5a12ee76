#include "server/workspace/program.h"

#include <array>
#include <chrono>
#include <cstdint>
#include <functional>
#include <string_view>
#include <system_error>

#include <fmt/format.h>
#ifdef __APPLE__
#include <mach-o/dyld.h>
#endif

#include "server/syntax/hash.h"
#include "server/workspace/files.h"

namespace shardlens {

namespace fs = std::filesystem;

namespace {

constexpr std::chrono::days kKeepUnusedWorkers{60};

std::string digest(std::span<const EmbeddedFile> files) {
  syntax::Hash hash;
  for (const EmbeddedFile& file : files) {
    hash.add(file.path).add(std::hash<std::string_view>{}(file.text));
  }
  return fmt::format("{:016x}", hash.value());
}

void remove_unused_versions(const fs::path& versions) {
  std::error_code error;
  const auto limit = fs::file_time_type::clock::now() - kKeepUnusedWorkers;
  for (const fs::directory_entry& version : fs::directory_iterator(versions, error)) {
    if (version.last_write_time(error) < limit && !error) fs::remove_all(version, error);
  }
}

}  // namespace

fs::path program_path() {
#ifdef __APPLE__
  std::array<char, 4096> path{};
  std::uint32_t size = path.size();
  return _NSGetExecutablePath(path.data(), &size) == 0 ? resolved(path.data()) : fs::path();
#else
  std::error_code ignored;
  return fs::read_symlink("/proc/self/exe", ignored);
#endif
}

const std::string& program_identity() {
  static const std::string identity = [] {
    std::error_code ignored;
    const fs::path program = program_path();
    return fmt::format(
        "{} {} {} {}", SHARDLENS_VERSION, digest(worker_files()), fs::file_size(program, ignored),
        fs::last_write_time(program, ignored).time_since_epoch() / std::chrono::microseconds(1));
  }();
  return identity;
}

fs::path unpack_worker(const fs::path& cache, std::span<const EmbeddedFile> files) {
  fs::path folder = cache / "worker" / digest(files);
  std::error_code ignored;
  for (const EmbeddedFile& file : files) {
    const fs::path path = folder / file.path;
    if (try_read_file(path) == file.text) continue;
    fs::create_directories(path.parent_path(), ignored);
    write_file_atomically(path, file.text);
  }
  fs::last_write_time(folder, fs::file_time_type::clock::now(), ignored);
  remove_unused_versions(folder.parent_path());
  return folder;
}

}  // namespace shardlens
