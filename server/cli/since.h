#pragma once

#include <string>
#include <vector>

#include "server/cli/outcome.h"
#include "server/cli/target_options.h"
#include "server/workspace/commit.h"

namespace shardlens::cli {

/// `--since REVISION`.
class Since {
 public:
  /// Reads the commit at once, so that a bad name costs no run. Throws SetupError.
  Since(const std::string& revision, const std::vector<TargetOutcome>& targets);

  /// Runs the same targets as the commit has them, and adds what has changed to their remarks.
  void apply(std::vector<TargetOutcome>& targets, const TargetOptions& options) const;

 private:
  std::vector<Commit> commits_;  ///< One for each target.
};

}  // namespace shardlens::cli
