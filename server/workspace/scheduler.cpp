#include "server/workspace/scheduler.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "server/workspace/event_loop.h"
#include "server/workspace/files.h"
#include "server/workspace/live_target.h"
#include "server/workspace/run_cache.h"
#include "server/workspace/worker_pool.h"

namespace shardlens {

/// Apart from `loop`, it is used on the scheduler's thread only.
class Scheduler::State {
 public:
  State(Callbacks callbacks, const RunOptions& options, const LauncherFactory& make_launcher)
      : launcher(make_launcher ? make_launcher(loop) : std::make_unique<WorkerPool>(loop, options)),
        cache(options),
        editor{loop, *launcher, cache, std::move(callbacks)},
        disk_check(loop),
        thread([this] { loop.run(); }) {}

  ~State() {
    loop.post([this] { loop.stop(); });
    thread.join();
  }
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  void with_target(std::string key, std::function<void(LiveTarget&)> action) {
    loop.post([this, key = std::move(key), action = std::move(action)] {
      if (const auto target = targets.find(key); target != targets.end()) action(target->second);
    });
  }

  /// A null `text` closes the buffer.
  void change_buffer(const std::string& path, std::shared_ptr<const std::string> text) {
    const auto before = source_text(path, editor.buffers);
    const bool was_open = editor.buffers.erase(path) > 0;
    if (text) editor.buffers[path] = std::move(text);
    const auto after = source_text(path, editor.buffers);
    if (before != after && !(before && after && *before == *after)) {
      for (auto& [key, target] : targets) target.source_changed(path);
    } else if (!was_open) {
      // It equals the disk, which may have changed without the editor saying so.
      check_disk_soon();
    }
  }

  /// One check serves a burst of changes, as from a checkout.
  void check_disk_soon() {
    if (disk_check.is_waiting()) return;
    disk_check.start({}, [this] {
      for (auto& [key, target] : targets) target.check_disk();
    });
  }

  EventLoop loop;
  std::unique_ptr<Launcher> launcher;
  RunCache cache;
  EditorState editor;
  std::map<std::string, LiveTarget> targets;
  Timer disk_check;
  std::thread thread;
};

Scheduler::Scheduler(Callbacks callbacks, const RunOptions& options,
                     const LauncherFactory& make_launcher)
    : state_(std::make_unique<State>(std::move(callbacks), options, make_launcher)) {}

Scheduler::~Scheduler() = default;

void Scheduler::set_target(std::string key, CaptureRequest request) {
  state_->loop.post([&state = *state_, key = std::move(key), request = std::move(request)] {
    state.targets.try_emplace(key, state.editor, key).first->second.set_request(request);
  });
}

void Scheduler::remove_target(std::string key) {
  cancel(key);
  state_->loop.post([&state = *state_, key = std::move(key)] { state.targets.erase(key); });
}

void Scheduler::set_buffer(std::string path, std::string text, std::int64_t version) {
  text.erase(0, text.size() - without_byte_order_mark(text).size());
  auto shared = std::make_shared<const std::string>(std::move(text));
  state_->loop.post([&state = *state_, path = std::move(path), shared, version] {
    state.editor.versions[path] = version;
    state.change_buffer(path, shared);
  });
}

void Scheduler::close_buffer(std::string path) {
  state_->loop.post([&state = *state_, path = std::move(path)] {
    state.editor.versions.erase(path);
    state.change_buffer(path, nullptr);
  });
}

void Scheduler::file_changed(std::string path) {
  state_->loop.post([&state = *state_, path = std::move(path)] {
    if (!state.editor.buffers.contains(path)) {
      for (auto& [key, target] : state.targets) target.source_changed(path);
    }
    state.check_disk_soon();
  });
}

void Scheduler::recapture(std::string key) {
  state_->with_target(std::move(key), &LiveTarget::recapture);
}

void Scheduler::request_rank(std::string key, int rank) {
  state_->with_target(std::move(key), [rank](LiveTarget& target) {
    target.extend([&](Stages& stages) {
      if (std::ranges::count(stages.ranks, rank) == 0) stages.ranks.push_back(rank);
    });
  });
}

void Scheduler::request_export(std::string key, ExportStage stage) {
  state_->with_target(std::move(key), [stage = std::move(stage)](LiveTarget& target) {
    target.extend([&](Stages& stages) { stages.exported = stage; });
  });
}

void Scheduler::request_validation(std::string key, ValidateStage stage) {
  state_->with_target(std::move(key), [stage = std::move(stage)](LiveTarget& target) {
    target.extend([&](Stages& stages) { stages.validation = stage; }, Job::kValidate);
  });
}

void Scheduler::cancel(std::string key) {
  state_->with_target(std::move(key), &LiveTarget::cancel);
}

}  // namespace shardlens
