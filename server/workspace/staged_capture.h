#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "server/trace/capture.h"
#include "server/workspace/event_loop.h"
#include "server/workspace/launcher.h"
#include "server/workspace/run_cache.h"

namespace shardlens {

/// The runs that capture one target for one state of its sources: rank 0 leads, and when it has
/// shown the meshes, all the others. Destroying it cancels them. For the loop's thread only.
class StagedCapture {
 public:
  /// These must not destroy the capture. They may be called from within its methods.
  struct Events {
    /// A stage has ended, or the leading run or a validation has passed a mark.
    std::function<void()> on_update;
    std::function<void(const Progress&)> on_progress;
  };
  struct Options {
    bool read_cache = true;
    bool publish_marks = false;
  };

  StagedCapture(Launcher& launcher, RunCache& cache, CaptureRequest request, Buffers buffers,
                Options options, Events events);
  ~StagedCapture();
  StagedCapture(const StagedCapture&) = delete;
  StagedCapture& operator=(const StagedCapture&) = delete;

  /// Starts the runs that `stages` needs and that have not been made, and drops those that it no
  /// longer needs. An update follows, now or later.
  void proceed(Stages stages);
  /// Forgets a stage, so that `proceed` makes it again.
  void forget(Job job);
  /// Cancels the runs that have not ended. An export or validation among them is wanted no more.
  void give_up();

  [[nodiscard]] const Stages& stages() const { return request_.stages; }
  [[nodiscard]] bool is_running() const;
  [[nodiscard]] Capture capture() const;
  /// Of the runs that have ended.
  [[nodiscard]] std::vector<const Input*> inputs() const;
  /// How long the leading run took; nothing until it has ended, or when it came from the cache.
  [[nodiscard]] std::optional<Seconds> cost() const { return cost_; }

 private:
  using Key = std::pair<Job, int>;  ///< With the rank.
  struct Run {
    RunId id = 0;  ///< 0 when it came from the cache.
    JobOptions options;
    bool ended = false;
    bool is_repeat = false;  ///< Its result is from the cache; it runs for the other ranks' sake.
    std::chrono::steady_clock::time_point started;
    RunResult result;
  };

  static constexpr Key kLeading = {Job::kRecord, 0};

  [[nodiscard]] const Run* leading_run() const;
  [[nodiscard]] std::vector<std::pair<Key, JobOptions>> wanted() const;
  [[nodiscard]] RunSpec spec_of(Key key, const JobOptions& options) const;
  void advance();
  void begin(Key key, const JobOptions& options);
  void launch(Key key);
  void end(Key key, RunResult result);
  void drop(const std::function<bool(Key, const Run&)>& is_dropped);
  void report(std::string message) const;

  Launcher& launcher_;
  RunCache& cache_;
  CaptureRequest request_;
  Buffers buffers_;
  Options options_;
  Events events_;
  RunCache::Verdicts verdicts_;
  std::map<Key, Run> runs_;
  std::optional<Seconds> cost_;
};

}  // namespace shardlens
