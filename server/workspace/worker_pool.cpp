#include "server/workspace/worker_pool.h"

#include <algorithm>
#include <system_error>
#include <thread>

#include <fmt/format.h>
#include <sched.h>

#include "server/workspace/folders.h"
#include "server/workspace/suggestion.h"
#include "server/workspace/worker.h"

namespace shardlens {

namespace fs = std::filesystem;

namespace {

/// A worker holds hundreds of megabytes, which an editor left open overnight should give back.
constexpr std::chrono::hours kIdleLife{2};

int usable_cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

/// Says so without the wait for Python.
void require_files(const RunSpec& spec) {
  const Target& target = spec.target;
  std::error_code ignored;
  if (target.module.empty() && !fs::is_regular_file(target.script, ignored) &&
      !spec.buffers.contains(target.script.string())) {
    throw SetupError(
        fmt::format("the script {} does not exist", target.script.string()),
        suggest_path(target.script,
                     "check the target's `script`, which starts at the configuration's folder"));
  }
  if (!fs::is_directory(target.cwd, ignored)) {
    throw SetupError(fmt::format("the folder {} does not exist", target.cwd.string()),
                     "check the target's `cwd`, which starts at the configuration's folder");
  }
}

}  // namespace

WorkerPool::WorkerPool(EventLoop& loop, RunOptions options)
    : loop_(loop), options_(std::move(options)), dispatcher_(loop), idle_(loop) {
  if (options_.parallel_runs <= 0) options_.parallel_runs = usable_cores();
}

WorkerPool::~WorkerPool() = default;

RunId WorkerPool::start(RunSpec spec, RunEvents events) {
  const auto is_later = [&](const Waiting& other) { return spec.leading && !other.spec.leading; };
  const auto place = std::ranges::find_if(queue_, is_later);
  queue_.insert(place, {++last_id_, std::move(spec), std::move(events)});
  dispatch_soon();
  return last_id_;
}

void WorkerPool::cancel(RunId run) {
  if (std::erase_if(queue_, [&](const Waiting& waiting) { return waiting.id == run; }) > 0) return;
  for (const auto& worker : workers_) worker->cancel(run);
  dispatch_soon();
}

void WorkerPool::dispatch_soon() {
  if (!dispatcher_.is_waiting()) dispatcher_.start({}, [this] { dispatch(); });
}

void WorkerPool::dispatch() {
  while (run_count() < options_.parallel_runs) {
    // A validation has processes and a rendezvous of its own, so only one runs at a time.
    const auto next = std::ranges::find_if(queue_, [&](const Waiting& waiting) {
      return waiting.spec.job != Job::kValidate || run_count(Job::kValidate) == 0;
    });
    if (next == queue_.end()) break;
    Waiting run = std::move(*next);
    queue_.erase(next);
    try {
      require_files(run.spec);
      Worker& worker = worker_for(run.spec);
      worker.start(run.id, std::move(run.spec), std::move(run.events));
    } catch (const SetupError& error) {
      run.events.on_end({.failure = error.failure()});
    }
  }
  std::erase_if(current_, [](const auto& entry) { return entry.second->failure().has_value(); });
  std::erase_if(workers_, [&](const std::unique_ptr<Worker>& worker) {
    const auto is_this = [&](const auto& entry) { return entry.second == worker.get(); };
    return worker->run_count() == 0 && std::ranges::none_of(current_, is_this);
  });
  if (workers_.empty()) return;
  idle_.start(kIdleLife, [this] {
    current_.clear();
    dispatch();
  });
}

Worker& WorkerPool::worker_for(const RunSpec& spec) {
  if (options_.cache.empty()) options_.cache = cache_folder();
  const WorkerKey key = {spec.python, start_up_variables(spec)};
  Worker*& worker = current_[key];
  // To look takes 10 ms, and the full run that follows one from a snapshot does.
  const bool must_be_current = spec.leading && !spec.resume;
  if (worker == nullptr || worker->failure() || (must_be_current && worker->is_outdated())) {
    workers_.push_back(std::make_unique<Worker>(loop_, key.first, key.second, options_.cache,
                                                [this] { dispatch_soon(); }));
    worker = workers_.back().get();
  }
  return *worker;
}

int WorkerPool::run_count(std::optional<Job> job) const {
  int count = 0;
  for (const auto& worker : workers_) count += worker->run_count(job);
  return count;
}

}  // namespace shardlens
