#pragma once

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "server/cli/command.h"
#include "server/cli/outcome.h"
#include "server/workspace/capture_request.h"

namespace shardlens::cli {

/// TARGET and the options that go with it, for every command that runs a script.
class TargetOptions {
 public:
  /// Adds them to `syntax`: TARGET first, the rest after the command's own options.
  void add_to(Syntax& syntax);

  /// The targets meant, once for each world size, not yet captured. Throws SetupError.
  [[nodiscard]] std::vector<TargetOutcome> select() const;

  [[nodiscard]] std::size_t count_world_sizes() const {
    return std::max<std::size_t>(world_sizes_.size(), 1);
  }

  /// Fills in the captures of what `select` returned, with progress on stderr.
  void capture(std::vector<TargetOutcome>& targets, const Stages& stages) const;
  /// The same, with stages of its own for each target.
  void capture(std::vector<TargetOutcome>& targets, const std::vector<Stages>& stages) const;
  /// `capture`, and the analysis of each.
  void capture_and_analyze(std::vector<TargetOutcome>& targets, const Stages& stages) const;

 private:
  void show_output(const TargetOutcome& target) const;

  std::vector<std::string> names_;
  std::string module_;
  std::vector<int> world_sizes_;
  std::string launcher_;
  std::string gpu_;
  std::optional<int> steps_;
  std::optional<int> timeout_;
  std::string python_;
  bool no_cache_ = false;
  bool show_output_ = false;
  mutable std::set<std::string> shown_;  ///< A command may capture a target more than once.
  std::optional<std::vector<std::string>> script_arguments_;
};

}  // namespace shardlens::cli
