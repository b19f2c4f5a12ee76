#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "server/trace/capture.h"
#include "server/workspace/event_loop.h"
#include "server/workspace/launcher.h"
#include "server/workspace/run_cache.h"

namespace shardlens {

/// The runs that capture one target for one state of its sources. Rank 0 leads alone, for a first
/// answer and to show the meshes; then the ranks run together, and their traces take its place. A
/// run that fails for want of other ranks is repeated with them. Destroying it cancels the runs.
/// After an edit, a run from a snapshot may answer before them, and is never the result.
/// For the loop's thread only.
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
    std::string snapshot;  ///< The name for a snapshot of rank 0; empty for none.
    bool resume = false;   ///< One of that name may give a first answer.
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
  /// What the runs that have ended read on disk, and the folders in which packages are installed.
  [[nodiscard]] std::vector<const Input*> inputs() const;
  /// How long the leading run took; nothing until it has ended, or when it came from the cache.
  [[nodiscard]] std::optional<Seconds> cost() const { return cost_; }

 private:
  using Key = std::pair<Job, int>;  ///< With the rank.
  struct Order {
    JobOptions options;
    std::set<int> ranks;  ///< Those that run together; empty for one alone.

    bool operator==(const Order&) const = default;
  };
  struct Run {
    RunId id = 0;  ///< 0 when it came from the cache.
    Order order;
    std::set<int> added_ranks;  ///< Earlier attempts lacked these.
    std::set<std::string> library_loops;
    int attempts = 0;
    int ended_ranks = 0;
    bool ended = false;
    std::chrono::steady_clock::time_point started;
    RunResult result;
  };

  static constexpr Key kAlone = {Job::kRecord, 0};
  static constexpr Key kTogether = {Job::kRecord, -1};
  static constexpr Key kPreview = {Job::kRecord, -2};

  [[nodiscard]] const Run* ended_run(Key key) const;
  /// The trace of the run from the snapshot, if there is one.
  [[nodiscard]] const std::shared_ptr<const Trace>& preview() const;
  /// Whether a snapshot from after the set-up has answered, so that no new one is needed.
  [[nodiscard]] bool has_snapshot() const;
  [[nodiscard]] Key leading() const;
  [[nodiscard]] bool has_scouted() const;
  [[nodiscard]] Order leading_order() const;
  [[nodiscard]] bool is_first_answer_due() const;
  [[nodiscard]] std::vector<std::pair<Key, Order>> wanted() const;
  [[nodiscard]] RunSpec spec_of(Key key) const;
  void add_ranks(Capture& capture, Key key, const Run& run) const;
  void advance();
  void begin(Key key);
  void launch(Key key);
  void end(Key key, const RunResult& result);
  /// Ends the run with this result, or begins it again with the ranks that it lacked, or with the
  /// loops that it could not leave.
  void accept(Key key, RunResult result);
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
  std::set<std::string> library_loops_;  ///< What any run was stopped in.
  std::optional<Seconds> cost_;
  bool has_restarted_ = false;  ///< The preview runs the user's files again from the top.
};

}  // namespace shardlens
