#pragma once

#include <filesystem>
#include <string>

#include "server/workspace/setup_error.h"

namespace shardlens {

/// Where an interpreter may have been named, in order of precedence. Each is empty, a program's
/// path or name, or an environment's folder.
struct InterpreterHints {
  std::string command_line;    ///< `--python`; relative to the current folder.
  std::string configured;      ///< `Configuration::python`; relative to `root`.
  std::string editor;          ///< The editor's choice; relative to `root`.
  std::filesystem::path root;  ///< The project's folder.
};

struct Interpreter {
  std::filesystem::path path;  ///< Absolute. Links are kept: they tell Python its environment.
  std::string source;          ///< For people: "--python", "the active environment", "PATH"...
};

/// The first of the hints, else of the active environment, the project's `.venv`, the program's own
/// folder and `PATH`; of these four, an environment without torch yields to a later one. Starts no
/// process. Throws SetupError when a named interpreter does not exist, or there is none at all.
[[nodiscard]] Interpreter find_interpreter(const InterpreterHints& hints);

}  // namespace shardlens
