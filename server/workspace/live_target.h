#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "server/workspace/event_loop.h"
#include "server/workspace/launcher.h"
#include "server/workspace/run_cache.h"
#include "server/workspace/scheduler.h"
#include "server/workspace/staged_capture.h"
#include "server/workspace/watched_sources.h"

namespace shardlens {

/// What the targets of one scheduler share.
struct EditorState {
  EventLoop& loop;
  Launcher& launcher;
  RunCache& cache;
  Scheduler::Callbacks callbacks;
  Buffers buffers;
  std::map<std::string, std::int64_t> versions;
  std::uint64_t generation = 0;
};

/// The pause between an edit and its capture, for a target whose leading run takes `cost`.
[[nodiscard]] Seconds debounce_for(Seconds cost);

/// One target in the editor: decides when its capture is outdated and when the next one starts.
/// Scheduler describes the behaviour. For the loop's thread only.
class LiveTarget {
 public:
  LiveTarget(EditorState& editor, std::string key);

  void set_request(CaptureRequest request);
  /// The text of `path` has changed, in a buffer or on disk.
  void source_changed(const std::string& path);
  /// Anything may have changed on disk.
  void check_disk();
  void recapture();
  /// `again` names a stage to make anew even if the capture has it.
  void extend(const std::function<void(Stages&)>& change, std::optional<Job> again = std::nullopt);
  void cancel();

 private:
  void outdate(Seconds delay, bool by_typing = false, std::optional<Stages> stages = {});
  void start();
  void publish();
  void set_busy(bool busy);
  [[nodiscard]] const Buffers& buffers() const;

  EditorState& editor_;
  std::string key_;
  std::string snapshot_;  ///< The name of the one that edits may go on from; empty if none.
  std::optional<CaptureRequest> request_;
  Stages next_stages_;  ///< Of the capture that waits.
  bool next_reads_cache_ = true;
  Timer pause_;    ///< Waits to start the next capture.
  Timer replace_;  ///< Waits to drop a capture that has turned out to be outdated.
  Seconds cost_{0};

  std::unique_ptr<StagedCapture> capture_;
  std::uint64_t generation_ = 0;
  std::map<std::string, std::int64_t> versions_;
  WatchedSources sources_;
  std::set<std::string> expected_;  ///< The sources that the next capture will probably read.
  bool busy_ = false;
  /// The capture failed, so what it depends on is not known: any edit retries.
  bool retry_on_edit_ = false;
  bool disk_changed_ = false;  ///< Since the capture started.
};

}  // namespace shardlens
