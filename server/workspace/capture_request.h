#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "server/workspace/inputs.h"
#include "server/workspace/target.h"

namespace shardlens {

/// Reaches the worker's job as `request.options`. The export and validate jobs also find there
/// `model` and `reference`, when the target sets them; the validate job gets `cache`, a folder that
/// it may write and that outlives it.
using JobOptions = std::map<std::string, std::variant<bool, std::int64_t, double, std::string>>;

struct ExportStage {
  int rank = 0;
  JobOptions options;

  bool operator==(const ExportStage&) const = default;
};

/// Only with the option `device` = "cuda" does this stage see the machine's GPUs. It is not cached.
struct ValidateStage {
  JobOptions options;

  bool operator==(const ValidateStage&) const = default;
};

/// Which runs a capture is made of. Those after the first are skipped when it could not be made.
struct Stages {
  /// The ranks to record, if any. They run together, and rank 0 is always among them.
  std::vector<int> ranks = {0};
  bool other_ranks = true;  ///< Also all ranks up to 8, else those that can differ.
  bool dynamo = true;
  std::optional<ExportStage> exported;
  std::optional<ValidateStage> validation;

  bool operator==(const Stages&) const = default;
};

struct CaptureRequest {
  Target target;
  std::filesystem::path python;  ///< From `find_interpreter`.
  Stages stages;
  /// Texts to run in place of these files. With them, the editor's buffers do not count.
  std::optional<Buffers> sources;

  bool operator==(const CaptureRequest&) const = default;
};

/// How far a capture has come.
struct Progress {
  std::string target;
  std::string message;  ///< "starting Python", "recording rank 0", "finding graph breaks"...
  int done = 0;         ///< Ranks that have ended, over all runs,
  int total = 0;        ///< of these. It grows once the first run has shown the meshes.
};

/// How runs are carried out.
struct RunOptions {
  bool use_cache = true;        ///< When false, the cache is neither read nor written.
  int parallel_runs = 0;        ///< 0 for the number of cores.
  std::filesystem::path cache;  ///< Empty for `cache_folder()`.
};

}  // namespace shardlens
