#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/trace/capture.h"
#include "server/workspace/capture_request.h"

namespace shardlens {

class EventLoop;
class Launcher;

/// A capture as far as it has come. Later updates of one generation hold all that earlier ones did.
struct CaptureUpdate {
  std::string key;  ///< As given to `Scheduler::set_target`.
  Capture capture;
  /// Grows with each capture that starts. No update follows one of a later generation.
  std::uint64_t generation = 0;
  /// The version of each open buffer when the capture started. The text that ran is in the traces.
  std::map<std::string, std::int64_t> versions;
  /// The data files and folders that the ended runs read outside of installed packages, or looked
  /// for in vain. Report their changes with `file_changed`.
  std::vector<std::string> files;
};

/// Keeps the captures of an editor's targets up to date, on a thread of its own.
///
/// Each target has at most one capture running and one waiting. An edit of a file that the target
/// reads cancels the running one and starts the next after a pause, which follows the measured cost
/// of a capture. An edit that leaves the tokens as they were (the same text, comments, white space)
/// cancels and starts nothing. Half-typed code is captured like any other: its trace holds a
/// `SyntaxError`, and the caller decides to keep showing the previous one.
///
/// Every method may be called from any thread, returns at once, and takes effect in order. Paths
/// are absolute, with symbolic links resolved. Giving it a target runs that target's code: check
/// trust first.
class Scheduler {
 public:
  /// Called on the scheduler's thread, one at a time, and not after the destructor has returned.
  /// They should hand their work to another thread. Any may be empty.
  struct Callbacks {
    std::function<void(CaptureUpdate)> on_update;
    std::function<void(const std::string& key, const Progress&)> on_progress;
    /// True when a target's results have become outdated or it is first given; false when nothing
    /// runs or waits for it any more, after its last update. The two alternate, and each
    /// `recapture` and `request_` call lies between such a pair.
    std::function<void(const std::string& key, bool busy)> on_busy;
    /// A data file has changed, which outdates all of the target's updates so far.
    std::function<void(const std::string& key)> on_data_changed;
  };

  using LauncherFactory = std::function<std::unique_ptr<Launcher>(EventLoop&)>;

  /// `make_launcher` replaces the Python workers in tests.
  explicit Scheduler(Callbacks callbacks, const RunOptions& options = {},
                     const LauncherFactory& make_launcher = nullptr);
  /// Ends every run and worker.
  ~Scheduler();
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  /// Adds or changes the target known as `key` and captures it; an equal request changes nothing.
  void set_target(std::string key, CaptureRequest request);
  void remove_target(std::string key);

  /// The editor opened or changed a file. Runs read `text` in place of what is on disk.
  void set_buffer(std::string path, std::string text, std::int64_t version);
  void close_buffer(std::string path);
  /// A file was changed, created or deleted on disk.
  void file_changed(std::string path);

  /// Captures the target again now, without the cache.
  void recapture(std::string key);
  /// Adds a stage to the target's current capture, or to the one that waits, and keeps the rest.
  /// The result comes as an update; the next edit drops the stage again.
  void request_rank(std::string key, int rank);
  void request_export(std::string key, ExportStage stage);
  void request_validation(std::string key, ValidateStage stage);
  /// Stops what runs or waits for the target, until the next edit.
  void cancel(std::string key);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace shardlens
