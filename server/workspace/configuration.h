#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "protocol/source_range.h"
#include "server/analysis/settings.h"
#include "server/workspace/setup_error.h"
#include "server/workspace/target.h"

namespace shardlens {

/// A target, and how its traces are judged.
struct ConfiguredTarget {
  Target target;
  Settings settings;  ///< The project's, with this target's own keys laid over them.
  Location location;  ///< Its `[[target]]` line; no file for a script that is not configured.
};

/// A project's `shardlens.toml`, or the `[tool.shardlens]` table of its `pyproject.toml`.
struct Configuration {
  std::filesystem::path file;  ///< Empty when the project has no configuration.
  std::filesystem::path root;  ///< The project's folder; relative paths start here.
  std::string python;          ///< The `python` key as written; empty when absent.
  std::vector<Hardware> hardware = built_in_hardware();  ///< Then the project's own.
  Settings settings;
  std::vector<ConfiguredTarget> targets;
};

/// The configuration in `folder` or the nearest folder above it. With none, the result has no file
/// and no targets, and its root is `folder`. Throws SetupError, with the line at fault. A target
/// whose script is missing is no error here: its capture fails.
[[nodiscard]] Configuration load_configuration(const std::filesystem::path& folder);

/// Reads `text` as the content of `file`, whose name tells which of the two forms it has.
[[nodiscard]] Configuration parse_configuration(std::string_view text,
                                                const std::filesystem::path& file);

/// What a command line says about its TARGET.
struct TargetSelection {
  std::string target;  ///< A configured name or a script; empty for every configured target.
  std::optional<int> world_size;
  std::optional<std::vector<std::string>> args;  ///< What follows `--`; replaces configured ones.
  std::string module;                            ///< In place of `target`, as for `python -m`.
};

/// The configuration that governs `selection` on a command line given in `cwd`: that above the
/// script when one is named and has one, else that above `cwd`. Throws SetupError.
[[nodiscard]] Configuration load_configuration_for(const TargetSelection& selection,
                                                   const std::filesystem::path& cwd);

/// The targets that `selection` means; never none. A script or module that targets are configured
/// for means those; any other runs in `cwd` with defaults. Throws SetupError for an unknown name, a
/// missing script, or an empty selection in a project without targets.
[[nodiscard]] std::vector<ConfiguredTarget> select_targets(const Configuration& configuration,
                                                           const TargetSelection& selection,
                                                           const std::filesystem::path& cwd);

/// The configuration's hardware of this name. Throws SetupError, which stands at `location`.
[[nodiscard]] const Hardware& find_hardware(const Configuration& configuration,
                                            const std::string& name, const Location& location = {});

/// Has the target's script run, and its step estimated, on this hardware.
void use_hardware(ConfiguredTarget& configured, Hardware hardware);

/// The world size of a target that names none.
inline constexpr int kDefaultWorldSize = 8;
inline constexpr int kMaxSteps = 1000;
inline constexpr int kMaxTimeoutSeconds = 7 * 24 * 3600;

}  // namespace shardlens
