#include "server/workspace/configuration.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <system_error>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/workspace/files.h"
#include "server/workspace/suggestion.h"

namespace shardlens {

namespace fs = std::filesystem;

namespace {

/// Launchers, notebooks and configurations, which people take for the script.
constexpr std::array<std::string_view, 8> kOtherExtensions = {
    ".sh", ".slurm", ".sbatch", ".ipynb", ".toml", ".yaml", ".yml", ".json"};

/// The variable of each of `kLaunchers` by which a target's `env` sets the ranks of a host.
constexpr std::array<const char*, kLaunchers.size()> kRanksPerHost = {
    "LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE"};

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

std::optional<Configuration> configuration_in(const fs::path& folder) {
  std::error_code ignored;
  if (const fs::path own = folder / "shardlens.toml";
      fs::exists(fs::symlink_status(own, ignored))) {
    return parse_configuration(read_file(own), own);
  }
  // What is wrong with a pyproject.toml that has nothing for shardlens is not its business.
  const fs::path shared = folder / "pyproject.toml";
  const std::string text = try_read_file(shared).value_or("");
  if (text.find("shardlens") == std::string::npos) return std::nullopt;
  Configuration configuration = parse_configuration(text, shared);
  if (configuration.file.empty()) return std::nullopt;
  return configuration;
}

/// A name wins over a file that is spelled the same.
std::vector<ConfiguredTarget> configured_targets(const Configuration& configuration,
                                                 const std::string& written, const fs::path& cwd) {
  std::vector<ConfiguredTarget> found;
  const fs::path script = resolved(cwd / written);
  for (const ConfiguredTarget& configured : configuration.targets) {
    if (configured.target.name == written) return {configured};
    if (configured.target.script == script) found.push_back(configured);
  }
  return found;
}

[[noreturn]] void refuse_selection(const Configuration& configuration, const std::string& written,
                                   const fs::path& script) {
  std::error_code ignored;
  if (fs::is_directory(script, ignored)) {
    throw SetupError(fmt::format("`{}` is a folder, not a script or a target", written),
                     "name the script that you give to torchrun, or nothing for every target");
  }
  if (configuration.targets.empty() || written.ends_with(".py") ||
      written.find('/') != std::string::npos) {
    throw SetupError(
        fmt::format("the script {} does not exist", script.string()),
        suggest_path(script,
                     "check the path, or run `shardlens init` to find the project's scripts"));
  }
  std::vector<std::string> names;
  for (const ConfiguredTarget& configured : configuration.targets) {
    names.push_back(configured.target.name);
  }
  throw SetupError(fmt::format("there is no target or script called `{}`", written),
                   suggest(written, names, "targets"));
}

ConfiguredTarget unconfigured_target(const Configuration& configuration, const std::string& written,
                                     const fs::path& cwd) {
  const fs::path script = resolved(cwd / written);
  if (!is_file(script)) refuse_selection(configuration, written, script);
  if (std::ranges::count(kOtherExtensions, script.extension().string()) > 0) {
    throw SetupError(fmt::format("`{}` is not a Python script", written),
                     "name the file that torchrun starts, with its arguments after `--`");
  }
  const bool inside = is_within(script, configuration.root);
  const bool named_by_path = inside && !configuration.file.empty();
  return {
      .target = {.name = named_by_path ? script.lexically_relative(configuration.root).string()
                                       : script.filename().string(),
                 .script = script,
                 .world_size = kDefaultWorldSize,
                 .device = configuration.settings.hardware.device,
                 .cwd = resolved(cwd),
                 .roots = {configuration.root}},
      .settings = configuration.settings,
  };
}

std::vector<ConfiguredTarget> targets_of_module(const Configuration& configuration,
                                                const std::string& module, const fs::path& cwd) {
  if (module.ends_with(".py") || module.find('/') != std::string::npos) {
    throw SetupError(fmt::format("`{}` is a path, not a module", module),
                     "leave out `-m`, or write the module with dots: `-m pkg.train`");
  }
  std::vector<ConfiguredTarget> found = configuration.targets;
  std::erase_if(found, [&](const ConfiguredTarget& each) { return each.target.module != module; });
  if (!found.empty()) return found;
  return {{.target = {.name = module,
                      .module = module,
                      .world_size = kDefaultWorldSize,
                      .cwd = resolved(cwd),
                      .roots = {configuration.root}},
           .settings = configuration.settings}};
}

}  // namespace

Configuration load_configuration(const fs::path& folder) {
  const fs::path start = resolved(folder);
  for (fs::path place = start;; place = place.parent_path()) {
    if (auto configuration = configuration_in(place)) return std::move(*configuration);
    if (place == place.parent_path()) return {.root = start};
  }
}

Configuration load_configuration_for(const TargetSelection& selection, const fs::path& cwd) {
  Configuration here = load_configuration(cwd);
  const fs::path script = resolved(cwd / selection.target);
  if (!is_file(script) || !configured_targets(here, selection.target, cwd).empty()) return here;
  Configuration there = load_configuration(script.parent_path());
  return there.file.empty() ? here : there;
}

std::vector<ConfiguredTarget> select_targets(const Configuration& configuration,
                                             const TargetSelection& selection,
                                             const fs::path& cwd) {
  if (selection.world_size &&
      (*selection.world_size < 1 || *selection.world_size > kMaxWorldSize)) {
    throw SetupError(fmt::format("the world size must be from 1 to {}", kMaxWorldSize),
                     "give the number of ranks: nodes times GPUs on each");
  }
  std::vector<ConfiguredTarget> targets = configuration.targets;
  if (!selection.module.empty()) {
    targets = targets_of_module(configuration, selection.module, cwd);
  } else if (!selection.target.empty()) {
    targets = configured_targets(configuration, selection.target, cwd);
    if (targets.empty()) targets = {unconfigured_target(configuration, selection.target, cwd)};
  } else if (targets.empty()) {
    throw SetupError(
        configuration.file.empty()
            ? fmt::format("there is no shardlens.toml in {} or above", configuration.root.string())
            : fmt::format("{} has no target", configuration.file.string()),
        "name a script, as in `shardlens check train.py --world-size 8`, or run `shardlens init`");
  }
  for (ConfiguredTarget& configured : targets) {
    Target& target = configured.target;
    target.world_size = selection.world_size.value_or(target.world_size);
    if (selection.args) {
      target.args = *selection.args;
      target.validate_args.reset();
    }
  }
  return targets;
}

const Hardware& find_hardware(const Configuration& configuration, const std::string& name,
                              const Location& location) {
  std::vector<std::string> names;
  for (const Hardware& hardware : configuration.hardware) {
    if (hardware.name == name) return hardware;
    names.push_back(hardware.name);
  }
  const std::string nearest = nearest_choice(name, names);
  throw SetupError(
      fmt::format("there is no GPU called `{}`", name),
      fmt::format(
          "{}the GPUs are `{}`; a [hardware.NAME] table in shardlens.toml describes another",
          nearest.empty() ? "" : fmt::format("did you mean `{}`?\n", nearest),
          fmt::join(names, "`, `")),
      location);
}

void use_hardware(ConfiguredTarget& configured, Hardware hardware) {
  Target& target = configured.target;
  const auto launcher = std::ranges::find(kLaunchers, target.launcher) - kLaunchers.begin();
  if (const auto set = target.env.find(kRanksPerHost.at(launcher)); set != target.env.end()) {
    int ranks = 0;
    std::from_chars(set->second.data(), set->second.data() + set->second.size(), ranks);
    if (ranks > 0) hardware.device.per_host = ranks;
  }
  target.device = hardware.device;
  configured.settings.hardware = std::move(hardware);
}

}  // namespace shardlens
