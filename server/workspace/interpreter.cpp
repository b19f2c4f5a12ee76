#include "server/workspace/interpreter.h"

#include <algorithm>
#include <optional>
#include <sstream>
#include <string_view>
#include <system_error>
#include <vector>

#include <fmt/format.h>
#include <unistd.h>

#include "server/workspace/files.h"
#include "server/workspace/program.h"

namespace shardlens {

namespace fs = std::filesystem;

namespace {

constexpr const char* kNameOne =
    "name the interpreter that has your torch, with --python or the `python` key";

bool is_program(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

std::optional<fs::path> python_in(const fs::path& folder) {
  for (const char* name : {"python3", "python"}) {
    if (is_program(folder / name)) return folder / name;
  }
  return std::nullopt;
}

/// Relative entries are left out: they would run a program that the project brought along.
std::vector<fs::path> search_path() {
  std::vector<fs::path> folders;
  std::istringstream entries(environment_variable("PATH"));
  for (std::string entry; std::getline(entries, entry, ':');) {
    if (entry.starts_with('/')) folders.emplace_back(entry);
  }
  return folders;
}

Interpreter named_interpreter(const std::string& name, const fs::path& base, const char* source) {
  if (name.find('/') == std::string::npos) {
    for (const fs::path& folder : search_path()) {
      if (is_program(folder / name)) return {folder / name, source};
    }
  }
  const fs::path written = base / expand_home(name);
  const fs::path path = resolved(written.parent_path()) / written.filename();
  if (is_program(path)) return {path, source};
  for (const fs::path& folder : {resolved(path) / "bin", resolved(path)}) {
    if (auto python = python_in(folder)) return {*python, source};
  }
  std::error_code ignored;
  const char* cause = fs::is_directory(path, ignored) ? "is a folder without bin/python"
                      : fs::exists(path, ignored)     ? "is not executable"
                                                      : "does not exist";
  throw SetupError(fmt::format("the interpreter `{}`, from {}, {}", name, source, cause), kNameOne);
}

/// Only a closed environment can be seen to lack torch without starting it.
bool lacks_torch(const fs::path& python) {
  const fs::path prefix = python.parent_path().parent_path();
  std::error_code ignored;
  const auto venv = try_read_file(prefix / "pyvenv.cfg");
  const bool closed = venv ? venv->find("include-system-site-packages = true") == std::string::npos
                           : fs::is_directory(prefix / "conda-meta", ignored);
  if (!closed) return false;
  for (const fs::path& version : fs::directory_iterator(prefix / "lib", ignored)) {
    for (const fs::path& entry : fs::directory_iterator(version / "site-packages", ignored)) {
      const std::string name = entry.filename().string();
      if (name == "torch" || name.starts_with("torch-") || name.starts_with("torch.")) return false;
      // A path file of the user's own may lead anywhere.
      if (name.ends_with(".pth") && !name.starts_with('_') && name != "distutils-precedence.pth") {
        return false;
      }
    }
  }
  return true;
}

std::vector<Interpreter> unnamed_interpreters(const fs::path& root) {
  std::vector<Interpreter> found;
  const auto consider = [&](const fs::path& folder, const char* source) {
    if (!folder.is_absolute()) return;
    if (auto python = python_in(folder)) found.push_back({*python, source});
  };
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    consider(fs::path(environment_variable(variable)) / "bin", "the active environment");
  }
  consider(root / ".venv" / "bin", "the project's .venv");
  consider(program_path().parent_path(), "the folder of shardlens");
  for (const fs::path& folder : search_path()) {
    if (!python_in(folder)) continue;
    consider(folder, "PATH");
    break;
  }
  return found;
}

}  // namespace

Interpreter find_interpreter(const InterpreterHints& hints) {
  if (!hints.command_line.empty()) {
    return named_interpreter(hints.command_line, resolved("."), "--python");
  }
  const fs::path root = resolved(hints.root);
  if (!hints.configured.empty()) {
    return named_interpreter(hints.configured, root, "the configuration");
  }
  if (!hints.editor.empty()) return named_interpreter(hints.editor, root, "the editor");

  const std::vector<Interpreter> candidates = unnamed_interpreters(root);
  if (candidates.empty()) throw SetupError("there is no Python on this machine's PATH", kNameOne);
  const auto usable = std::ranges::find_if(
      candidates, [](const Interpreter& candidate) { return !lacks_torch(candidate.path); });
  // A Python from PATH of which nothing is known is no better than the environment that was meant.
  std::error_code ignored;
  const bool guess = usable != candidates.end() && usable->source == "PATH" &&
                     !fs::exists(usable->path.parent_path().parent_path() / "pyvenv.cfg", ignored);
  return usable == candidates.end() || guess ? candidates.front() : *usable;
}

}  // namespace shardlens
