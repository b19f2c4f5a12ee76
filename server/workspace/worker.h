#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

#include "server/workspace/capture_targets.h"
#include "server/workspace/event_loop.h"
#include "server/workspace/launcher.h"
#include "server/workspace/message_parser.h"
#include "server/workspace/worker_process.h"

namespace shardlens {

/// One Python worker and the runs that it was given. Whatever the worker does, each run that is not
/// cancelled gets its `on_end`.
class Worker {
 public:
  /// `on_change` is called when the worker has become ready or has failed, and when a run has left
  /// it. The worker must not be destroyed from within that call or a run's events.
  Worker(EventLoop& loop, const std::filesystem::path& python, const Environment& variables,
         const std::filesystem::path& cache, std::function<void()> on_change);
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  /// Only while there is no `failure`. The run waits until the worker is ready.
  void start(RunId id, RunSpec spec, RunEvents events);
  void cancel(RunId id);

  /// Set once it is ready.
  [[nodiscard]] const std::optional<WorkerInfo>& info() const { return info_; }
  /// Set once it has ended.
  [[nodiscard]] const std::optional<CaptureFailure>& failure() const { return failure_; }
  /// Counts cancelled runs until their processes are gone.
  [[nodiscard]] int run_count(std::optional<Job> job = std::nullopt) const;
  /// Whether a package was installed, or a library's file changed, since it imported them.
  [[nodiscard]] bool is_outdated() const;

 private:
  struct Run;

  void receive(std::string_view line);
  void become_ready(const nlohmann::json& message);
  void receive_for(RunId id, Run& run, const nlohmann::json& message,
                   const nlohmann::json* records);
  void send_run(RunId id, Run& run);
  void watch(Run& run, Seconds limit);
  void fail(CaptureFailure failure);

  EventLoop& loop_;
  std::filesystem::path python_;
  std::filesystem::path cache_;
  std::function<void()> on_change_;
  std::optional<WorkerInfo> info_;
  std::optional<CaptureFailure> failure_;
  std::shared_ptr<const Inputs> libraries_;
  std::map<RunId, std::shared_ptr<Run>> runs_;
  MessageParser parser_;
  Timer start_up_;
  std::optional<WorkerProcess> process_;
};

}  // namespace shardlens
