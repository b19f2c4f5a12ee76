#pragma once

#include <deque>
#include <filesystem>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "server/workspace/event_loop.h"
#include "server/workspace/launcher.h"
#include "server/workspace/worker_environment.h"

namespace shardlens {

class Worker;

/// Queues runs for the machine's cores, and keeps a worker for each interpreter. A worker starts
/// with its first run, and is replaced when it has died or its packages have changed.
class WorkerPool final : public Launcher {
 public:
  WorkerPool(EventLoop& loop, RunOptions options);
  ~WorkerPool() override;

  RunId start(RunSpec spec, RunEvents events) override;
  void cancel(RunId run) override;

 private:
  struct Waiting {
    RunId id = 0;
    RunSpec spec;
    RunEvents events;
  };
  using WorkerKey = std::pair<std::filesystem::path, Environment>;

  void dispatch_soon();
  void dispatch();
  Worker& worker_for(const RunSpec& spec);
  [[nodiscard]] int run_count(std::optional<Job> job = std::nullopt) const;

  EventLoop& loop_;
  RunOptions options_;
  RunId last_id_ = 0;
  std::deque<Waiting> queue_;
  std::vector<std::unique_ptr<Worker>> workers_;
  std::map<WorkerKey, Worker*> current_;  ///< The others only finish their runs.
  Timer dispatcher_;
  Timer idle_;
};

}  // namespace shardlens
