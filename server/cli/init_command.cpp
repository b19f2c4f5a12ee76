#include <algorithm>
#include <filesystem>

#include <fmt/format.h>

#include "server/analysis/wording.h"
#include "server/cli/command.h"
#include "server/cli/output/escape.h"
#include "server/cli/terminal.h"
#include "server/workspace/candidate_scripts.h"
#include "server/workspace/target_edits.h"

namespace shardlens::cli {
namespace {

std::string shown(const std::filesystem::path& path) {
  return printable(std::filesystem::proximate(path).string());
}

std::string describe(const CandidateScript& candidate) {
  return fmt::format(
      "{} on {} ({})", shown(candidate.script), count_of(candidate.world_size, "rank"),
      candidate.world_size_source.empty() ? "a guess"
                                          : "from " + printable(candidate.world_size_source));
}

/// Someone has chosen these targets, so they stay as they are.
void tell_of_existing(const Configuration& configuration, std::vector<CandidateScript> candidates) {
  std::erase_if(candidates, [&](const CandidateScript& candidate) {
    return std::ranges::any_of(configuration.targets, [&](const ConfiguredTarget& configured) {
      return configured.target.script == candidate.script;
    });
  });
  write_stdout(fmt::format("{} already has {}, and is left as it is.\n", shown(configuration.file),
                           count_of(std::ssize(configuration.targets), "target")));
  if (!candidates.empty()) write_stdout("Scripts without a target:\n");
  for (const CandidateScript& candidate : candidates) {
    write_stdout(fmt::format("  {}\n", describe(candidate)));
  }
}

class InitCommand : public Command {
 public:
  Syntax syntax() override {
    return {.name = "init",
            .summary = "Find the project's training scripts, and write them into shardlens.toml",
            .examples = {"shardlens init && shardlens check"}};
  }

  ExitStatus run() override {
    Configuration configuration = load_configuration(std::filesystem::current_path());
    const std::vector<CandidateScript> candidates = find_candidate_scripts(configuration.root);
    if (!configuration.targets.empty()) {
      tell_of_existing(configuration, candidates);
      return ExitStatus::kClean;
    }
    if (candidates.empty()) {
      throw SetupError(
          fmt::format("no script under {} starts distributed training",
                      configuration.root.string()),
          "run this in the project's folder, or write a shardlens.toml like this one:\n"
          "[[target]]\nname = \"train\"\nscript = \"train.py\"\nworld-size = 8");
    }
    for (const CandidateScript& candidate : candidates) {
      configuration = append_target(configuration, candidate.script, candidate.world_size);
      write_stdout(fmt::format("target {}: {}\n",
                               printable(configuration.targets.back().target.name),
                               describe(candidate)));
    }
    write_stdout(fmt::format(
        "Wrote {}. Set each target's `world-size` and `args` there, then run `shardlens check`.\n",
        shown(configuration.file)));
    return ExitStatus::kClean;
  }
};

}  // namespace

std::unique_ptr<Command> init_command() { return std::make_unique<InitCommand>(); }

}  // namespace shardlens::cli
