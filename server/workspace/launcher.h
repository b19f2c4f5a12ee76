#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "server/trace/capture.h"
#include "server/workspace/capture_request.h"
#include "server/workspace/inputs.h"

namespace shardlens {

enum class Job : std::uint8_t { kRecord, kDynamo, kExport, kValidate };

/// 0 is no run.
using RunId = std::int64_t;

/// One execution of a target's script, on one rank or on several together.
struct RunSpec {
  std::filesystem::path python;
  Target target;
  Job job = Job::kRecord;
  int rank = 0;
  JobOptions options;
  Buffers buffers;
  bool leading = false;  ///< The first run of a capture. It overtakes waiting runs.
  /// The ranks that run together, in order, `rank` among them; empty when it runs alone. All are
  /// recorded in a job `kRecord`. In another job the rest only take part in its collectives.
  std::vector<int> ranks;
  std::set<std::string> library_loops;  ///< Installed files whose loops are left like the user's.
  /// The name under which the run leaves a snapshot or, with `resume`, goes on from one. A resumed
  /// run ends after its first backward pass, and at once with no trace if its edits need more.
  std::string snapshot;
  bool resume = false;

  /// Those that send a trace.
  [[nodiscard]] std::vector<int> reporting_ranks() const {
    return job == Job::kRecord && !ranks.empty() ? ranks : std::vector{rank};
  }
};

struct RunResult {
  std::shared_ptr<const Trace> trace;  ///< Null when the run sent no record.
  std::string output;
  std::optional<CaptureFailure> failure;  ///< Why the trace has no end.
  bool timed_out = false;
  Inputs inputs;
  std::shared_ptr<const Inputs> libraries;  ///< What the worker had imported before the run.
  bool repeatable = false;                  ///< The same inputs would give the same result.
  /// Those of the spec's other reporting ranks, in order. Their inputs are among this one's.
  std::vector<RunResult> others;
};

/// Called on the loop's thread, and never from within `start` or after `cancel`.
struct RunEvents {
  /// The run has left the queue and its worker is ready.
  std::function<void()> on_start;
  /// The trace so far, at a `mark` record. When empty, no copies of the trace are made.
  std::function<void(std::shared_ptr<const Trace>)> on_mark;
  std::function<void(RunResult)> on_end;
  /// One more rank's script has ended. May be empty.
  std::function<void()> on_rank_end;
};

/// Carries out runs. It is used from the loop's thread only.
class Launcher {
 public:
  Launcher() = default;
  virtual ~Launcher() = default;
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;

  virtual RunId start(RunSpec spec, RunEvents events) = 0;
  /// Stops a run. Any id may be given.
  virtual void cancel(RunId run) = 0;
};

}  // namespace shardlens
