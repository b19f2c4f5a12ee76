#include "server/cli/target_options.h"

#include <algorithm>
#include <filesystem>

#include <fmt/format.h>

#include "server/cli/output/escape.h"
#include "server/cli/terminal.h"
#include "server/workspace/capture_targets.h"
#include "server/workspace/interpreter.h"

namespace shardlens::cli {
namespace {

void require_within(std::string_view option, std::optional<int> value, int most) {
  if (!value || (*value >= 1 && *value <= most)) return;
  throw SetupError(fmt::format("{} must be from 1 to {}", option, most), "");
}

/// Gives each target a name that no other has.
void tell_apart(std::vector<TargetOutcome>& targets, bool several_world_sizes) {
  for (TargetOutcome& outcome : targets) {
    const Target& target = outcome.configured.target;
    const bool shared = std::ranges::any_of(targets, [&](const TargetOutcome& other) {
      return other.configured.target.name == target.name &&
             other.configured.target.script != target.script;
    });
    outcome.name = shared ? std::filesystem::proximate(target.script).string() : target.name;
    if (several_world_sizes) outcome.name += fmt::format("@{}", target.world_size);
  }
}

bool needs_dynamo(const Settings& settings) {
  const auto is_off = [&](std::string_view rule) {
    const auto configured = settings.severities.find(rule);
    return configured != settings.severities.end() && !configured->second;
  };
  return !is_off("graph-break") || !is_off("recompile");
}

std::vector<Capture> capture_with_progress(const std::vector<CaptureRequest>& requests,
                                           const RunOptions& options) {
  ProgressLine line;
  return capture_targets(requests, options, [&](const Progress& progress) { line.show(progress); });
}

}  // namespace

void TargetOptions::add_to(Syntax& syntax) {
  syntax.options.insert(syntax.options.begin(),
                        {.name = "TARGET",
                         .help = "A configured name or a script; none means every configured one",
                         .value = &names_});
  syntax.options.push_back({.name = "-m",
                            .help = "In place of TARGET, run this module as `python -m` would",
                            .value = &module_,
                            .value_name = "MODULE"});
  syntax.options.push_back({.name = "--world-size",
                            .help = "The number of ranks, or several: 8,64",
                            .value = &world_sizes_,
                            .value_name = "N"});
  syntax.options.push_back({.name = "--launcher",
                            .help = "Whose variables a rank finds; torchrun's unless configured",
                            .value = &launcher_,
                            .choices = {kLaunchers.begin(), kLaunchers.end()}});
  std::vector<std::string> gpus;
  for (const Hardware& hardware : built_in_hardware()) gpus.push_back(hardware.name);
  syntax.options.push_back({.name = "--gpu",
                            .help = "The GPU to simulate and estimate for; h100 unless configured",
                            .value = &gpu_,
                            .value_name = "NAME",
                            .suggestions = std::move(gpus)});
  syntax.options.push_back({.name = "--steps",
                            .help = "Training steps before the run leaves the loop",
                            .value = &steps_,
                            .value_name = "N"});
  syntax.options.push_back({.name = "--timeout",
                            .help = "How long each run may take",
                            .value = &timeout_,
                            .value_name = "SECONDS"});
  syntax.options.push_back({.name = "--python",
                            .help = "The interpreter, or environment, that has your torch",
                            .value = &python_,
                            .value_name = "PATH"});
  syntax.options.push_back(
      {.name = "--no-cache", .help = "Neither read nor write the cache", .value = &no_cache_});
  syntax.options.push_back({.name = "--show-output",
                            .help = "Write what rank 0 printed to stderr",
                            .value = &show_output_});
  syntax.script_arguments = &script_arguments_;
}

std::vector<TargetOutcome> TargetOptions::select() const {
  require_within("--steps", steps_, kMaxSteps);
  require_within("--timeout", timeout_, kMaxTimeoutSeconds);
  if (!module_.empty() && !names_.empty()) {
    throw SetupError(fmt::format("both `-m {}` and the target `{}` are given", module_, names_[0]),
                     "leave out one of them; the module's own arguments go after `--`");
  }
  const std::filesystem::path cwd = std::filesystem::current_path();
  std::vector<std::optional<int>> world_sizes(world_sizes_.begin(), world_sizes_.end());
  if (world_sizes.empty()) world_sizes.emplace_back();

  std::vector<TargetOutcome> targets;
  for (const std::string& name : names_.empty() ? std::vector<std::string>{""} : names_) {
    const Configuration configuration = load_configuration_for({.target = name}, cwd);
    for (const std::optional<int>& world_size : world_sizes) {
      const auto selected =
          select_targets(configuration, {name, world_size, script_arguments_, module_}, cwd);
      const Interpreter interpreter = find_interpreter({.command_line = python_,
                                                        .configured = configuration.python,
                                                        .root = configuration.root});
      for (ConfiguredTarget configured : selected) {
        configured.target.steps = steps_.value_or(configured.target.steps);
        if (!launcher_.empty()) configured.target.launcher = launcher_;
        use_hardware(configured, gpu_.empty() ? configured.settings.hardware
                                              : find_hardware(configuration, gpu_));
        if (timeout_) configured.target.timeout = *timeout_;
        const bool repeated = std::ranges::any_of(targets, [&](const TargetOutcome& other) {
          return other.configured.target == configured.target;
        });
        if (repeated) continue;
        // Not the current folder, so that a baseline is the same from wherever it is written.
        const auto root = configuration.file.empty() && module_.empty()
                              ? configured.target.script.parent_path()
                              : configuration.root;
        targets.push_back({.configured = configured, .root = root, .python = interpreter.path});
      }
    }
  }
  tell_apart(targets, world_sizes.size() > 1);
  return targets;
}

void TargetOptions::capture(std::vector<TargetOutcome>& targets, const Stages& stages) const {
  capture(targets, std::vector(targets.size(), stages));
}

void TargetOptions::capture(std::vector<TargetOutcome>& targets,
                            const std::vector<Stages>& stages) const {
  std::vector<CaptureRequest> requests;
  for (const TargetOutcome& target : targets) {
    requests.push_back({target.configured.target, target.python, stages.at(requests.size())});
    requests.back().sources = target.sources;
    requests.back().target.name = target.name;
    requests.back().stages.dynamo &= needs_dynamo(target.configured.settings);
  }
  std::vector<Capture> captures = capture_with_progress(requests, {.use_cache = !no_cache_});
  for (std::size_t index = 0; index < targets.size(); ++index) {
    targets[index].capture = std::move(captures[index]);
    if (show_output_) show_output(targets[index]);
  }
}

void TargetOptions::show_output(const TargetOutcome& target) const {
  const std::string& output = target.capture.output;
  if (output.empty() || !shown_.insert(target.name).second) return;
  write_stderr(fmt::format("shardlens: {} printed:\n{}{}", printable(target.name),
                           printable_lines(output), output.ends_with('\n') ? "" : "\n"));
}

void TargetOptions::capture_and_analyze(std::vector<TargetOutcome>& targets,
                                        const Stages& stages) const {
  capture(targets, stages);
  for (TargetOutcome& target : targets) {
    target.analysis = analyze(target.capture, target.configured.settings);
  }
}

}  // namespace shardlens::cli
