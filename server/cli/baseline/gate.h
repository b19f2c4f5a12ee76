#pragma once

#include <filesystem>

#include "server/cli/baseline/baseline.h"
#include "server/cli/outcome.h"

namespace shardlens::cli {

/// `--baseline FILE`, with or without `--update-baseline`.
class BaselineGate {
 public:
  /// Reads the file at once, so that a bad one costs no run. Throws SetupError when it is damaged,
  /// newer, or missing and not to be written.
  BaselineGate(const std::filesystem::path& file, bool update);

  /// Compares the analysed targets with the baseline, or records them in it. Other targets' entries
  /// are kept. Nothing is written unless every target ran to its end. Throws SetupError when the
  /// file cannot be written.
  void apply(Outcome& outcome);

 private:
  void record(Outcome& outcome);
  void compare(TargetOutcome& target, const Outcome& outcome) const;

  std::filesystem::path file_;
  bool update_;
  Baseline baseline_;
};

}  // namespace shardlens::cli
