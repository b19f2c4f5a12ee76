#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/trace/capture.h"
#include "server/workspace/capture_request.h"
#include "server/workspace/inputs.h"

namespace shardlens {

enum class Job : std::uint8_t { kRecord, kDynamo, kExport, kValidate };

/// 0 is no run.
using RunId = std::int64_t;

/// One execution of a target's script.
struct RunSpec {
  std::filesystem::path python;
  Target target;
  Job job = Job::kRecord;
  int rank = 0;
  JobOptions options;
  Buffers buffers;
  /// The first run of a capture. It overtakes waiting runs, and the files that it writes are kept
  /// until it is cancelled.
  bool leading = false;
  RunId follows = 0;  ///< A leading run whose files this one should see.
};

struct RunResult {
  std::shared_ptr<const Trace> trace;  ///< Null when the run sent no record.
  std::string output;
  std::optional<CaptureFailure> failure;  ///< Why the trace has no end.
  bool timed_out = false;
  Inputs inputs;
  std::shared_ptr<const Inputs> libraries;  ///< What the worker had imported before the run.
  bool repeatable = false;                  ///< The same inputs would give the same result.
};

/// Called on the loop's thread, and never from within `start` or after `cancel`.
struct RunEvents {
  /// The run has left the queue and its worker is ready.
  std::function<void()> on_start;
  /// The trace so far, at a `mark` record. When empty, no copies of the trace are made.
  std::function<void(std::shared_ptr<const Trace>)> on_mark;
  std::function<void(RunResult)> on_end;
};

/// Carries out runs. It is used from the loop's thread only.
class Launcher {
 public:
  Launcher() = default;
  virtual ~Launcher() = default;
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;

  virtual RunId start(RunSpec spec, RunEvents events) = 0;
  /// Stops a run, or lets go of what an ended one left. Any id may be given.
  virtual void cancel(RunId run) = 0;
};

}  // namespace shardlens
