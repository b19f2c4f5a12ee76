#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "server/analysis/analysis.h"
#include "server/analysis/validation/summary.h"
#include "server/cli/command.h"
#include "server/trace/capture.h"
#include "server/workspace/configuration.h"
#include "server/workspace/inputs.h"

namespace shardlens::cli {

/// How a target was validated.
struct Validation {
  std::string backend;  ///< "lockstep", "gloo" or "nccl".
  std::string device;   ///< "cpu" or "cuda".
  ValidationSummary summary;
};

/// What became of one target at one world size.
struct TargetOutcome {
  std::string name;  ///< The target's, with "@N" after it when the call has several world sizes.
  ConfiguredTarget configured;
  std::filesystem::path root;  ///< Its project's folder.
  std::filesystem::path python;
  std::optional<Buffers> sources;  ///< Texts to run in place of these files.
  Capture capture;
  Analysis analysis;
  std::optional<Validation> validation;
  std::vector<std::string> remarks;  ///< Lines of plain text for the target's summary.

  /// Null when rank 0 was not recorded.
  [[nodiscard]] const Trace* first_rank() const;
  /// The capture's failures and the limits that cut its runs short. Empty only if it is complete.
  [[nodiscard]] std::vector<CaptureFailure> failures() const;
};

/// A diagnostic, once for all the targets that have it.
struct Finding {
  Diagnostic diagnostic;
  std::vector<std::string> targets;
};

/// All that one call of a command found out: what every output format is rendered from.
struct Outcome {
  std::vector<TargetOutcome> targets;
  std::vector<CaptureFailure> failures;  ///< Those that belong to no target.
  /// The mildest severity that fails the call; empty for `--fail-on never`.
  std::optional<Severity> fail_on = Severity::kWarning;
  bool all_notes = false;  ///< The full format folds no notes.

  /// Worst first, then by place.
  [[nodiscard]] std::vector<Finding> findings() const;
  /// Every failure, the targets' too, in the form of an error without a rule.
  [[nodiscard]] std::vector<Finding> all_failures() const;
  [[nodiscard]] bool complete() const { return all_failures().empty(); }
  [[nodiscard]] bool fails(Severity severity) const { return fail_on && severity <= *fail_on; }
  [[nodiscard]] ExitStatus exit_status() const;
};

}  // namespace shardlens::cli
