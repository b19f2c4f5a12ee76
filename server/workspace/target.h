#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "server/analysis/estimate/hardware.h"

namespace shardlens {

inline constexpr int kMaxWorldSize = 1 << 20;
inline constexpr std::array<const char*, 3> kLaunchers = {"torchrun", "srun", "mpirun"};

/// One way to start a training script: all that decides what its runs record. Paths are absolute,
/// with symbolic links resolved. docs/configuration.md describes the keys.
struct Target {
  std::string name;
  std::filesystem::path script;  ///< Empty when `module` is set.
  std::string module;
  std::vector<std::string> args;
  int world_size = 1;
  std::map<std::string, std::string> env;
  std::string launcher = "torchrun";  ///< One of `kLaunchers`, whose variables a rank finds.
  Device device;                      ///< That of its settings' hardware.
  std::filesystem::path cwd;
  /// The folders whose Python files are the user's code; the first is the project's.
  std::vector<std::filesystem::path> roots;
  int steps = 1;
  double timeout = 300;           ///< Seconds, for each run.
  std::int64_t memory_limit = 0;  ///< Resident bytes of each run; 0 for a share of the machine's.
  bool allow_network = false;
  std::map<std::string, std::vector<int>> groups;  ///< Names, with the ranks of one such group.
  std::string model;      ///< The module to export; empty lets the worker choose.
  std::string reference;  ///< "module:function", which builds the unsharded model.
  std::optional<std::vector<std::string>> validate_args;  ///< Replace `args` in validation.

  bool operator==(const Target&) const = default;
};

}  // namespace shardlens
