#include "server/workspace/commit.h"

#include <array>
#include <cerrno>
#include <cstring>
#include <memory>
#include <optional>
#include <sstream>
#include <utility>
#include <vector>

#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "server/workspace/files.h"

namespace shardlens {

namespace {

constexpr std::size_t kChangedFilesNamed = 4;

/// What it prints; nothing if it fails. No shell sees the arguments.
std::optional<std::string> ask_git(const std::filesystem::path& folder,
                                   std::vector<std::string> words) {
  words.insert(words.begin(), {"git", "--no-optional-locks", "-C", folder.string()});
  std::vector<char*> arguments(words.size() + 1);
  for (std::size_t index = 0; index < words.size(); ++index) arguments[index] = words[index].data();

  std::array<int, 2> ends = {-1, -1};
  int error = pipe2(ends.data(), O_CLOEXEC) == 0 ? 0 : errno;
  pid_t pid = 0;
  if (error == 0) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    error = posix_spawnp(&pid, "git", &actions, nullptr, arguments.data(), environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
  }
  std::string output;
  std::array<char, 1U << 14U> chunk{};
  for (ssize_t size = 0; error == 0 && (size = read(ends[0], chunk.data(), chunk.size())) != 0;) {
    if (size < 0 && errno != EINTR) break;
    if (size > 0) output.append(chunk.data(), size);
  }
  if (ends[0] >= 0) close(ends[0]);
  if (error != 0) {
    throw SetupError(fmt::format("cannot run git: {}", std::strerror(error)), "install Git");
  }
  int status = -1;
  while (waitpid(pid, &status, 0) < 0 && errno == EINTR) {
  }
  return status == 0 ? std::optional(std::move(output)) : std::nullopt;
}

std::string without_last_break(std::string text) {
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

}  // namespace

Commit read_commit(const std::filesystem::path& folder, const std::string& revision) {
  const auto top = ask_git(folder, {"rev-parse", "--show-toplevel"});
  if (!top) {
    throw SetupError(fmt::format("{} is not in a Git checkout", folder.string()),
                     "commit the code to compare with");
  }
  const std::filesystem::path root = without_last_break(*top);
  const auto found =
      ask_git(root, {"rev-parse", "--verify", "--end-of-options", revision + "^{commit}"});
  if (!found) {
    throw SetupError(fmt::format("the checkout has no commit `{}`", revision),
                     "commit the code to compare with, or fetch it");
  }
  const std::string hash = without_last_break(*found);
  const auto read_or_throw = [&](std::vector<std::string> words) {
    const std::string command = words.front();
    if (auto output = ask_git(root, std::move(words))) return std::move(*output);
    throw SetupError(fmt::format("`git {}` failed on the commit {}", command, hash),
                     "check the checkout with `git fsck`");
  };

  Commit commit{without_last_break(
      read_or_throw({"log", "-1", "--no-show-signature", "--format=%h %s", hash, "--"}))};
  std::istringstream names(
      read_or_throw({"diff", "--name-only", "--no-renames", "--diff-filter=a", "-z", hash, "--"}));
  std::vector<std::string> others;
  for (std::string name; std::getline(names, name, '\0');) {
    const std::filesystem::path path = root / name;
    std::error_code gone;
    if (name.ends_with(".py") &&
        std::filesystem::is_regular_file(std::filesystem::symlink_status(path, gone))) {
      const std::string text =
          read_or_throw({"cat-file", "blob", fmt::format("{}:{}", hash, name)});
      commit.sources[resolved(path)] = std::make_shared<std::string>(without_byte_order_mark(text));
    } else {
      others.push_back(name);
    }
  }
  if (others.size() > kChangedFilesNamed) {
    others[kChangedFilesNamed - 1] = fmt::format("{} more", others.size() - kChangedFilesNamed + 1);
    others.resize(kChangedFilesNamed);
  }
  if (!others.empty()) {
    commit.caveat =
        fmt::format("the changes to these files are in both runs: {}", fmt::join(others, ", "));
  }
  return commit;
}

}  // namespace shardlens
