#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <utility>

#include "server/workspace/event_loop.h"
#include "server/workspace/launcher.h"

namespace shardlens::testing {

/// Carries values from the scheduler's thread to the test's.
template <typename T>
class Mailbox {
 public:
  void put(T value) {
    const std::scoped_lock lock(mutex_);
    values_.push_back(std::move(value));
    filled_.notify_one();
  }
  /// Waits for the next value. The time limit only keeps a failing test from hanging.
  T take() {
    std::unique_lock lock(mutex_);
    if (!filled_.wait_for(lock, std::chrono::minutes(1), [&] { return !values_.empty(); })) {
      throw std::runtime_error("nothing came");
    }
    T value = std::move(values_.front());
    values_.pop_front();
    return value;
  }
  [[nodiscard]] std::size_t size() {
    const std::scoped_lock lock(mutex_);
    return values_.size();
  }

 private:
  std::mutex mutex_;
  std::condition_variable filled_;
  std::deque<T> values_;
};

/// A worker whose runs go on until the test ends them. Its public methods are for the test's
/// thread.
class ScriptedLauncher final : public Launcher {
 public:
  struct Run {
    RunId id = 0;
    RunSpec spec;
  };

  explicit ScriptedLauncher(EventLoop& loop) : loop_(loop) {}

  void mark(const Run& run, const std::shared_ptr<const Trace>& trace) {
    on_loop([&] {
      if (running_.contains(run.id)) running_.at(run.id).on_mark(trace);
    });
  }
  void end(const Run& run, const RunResult& result) {
    on_loop([&] {
      if (auto node = running_.extract(run.id)) node.mapped().on_end(result);
    });
  }
  [[nodiscard]] std::size_t running() {
    std::size_t count = 0;
    on_loop([&] { count = running_.size(); });
    return count;
  }
  /// Returns once the scheduler has handled all that it was told, and what is due at once from it.
  void settle() {
    std::promise<void> done;
    std::optional<Timer> timer;
    on_loop([&] { timer.emplace(loop_).start({}, [&] { done.set_value(); }); });
    done.get_future().wait();
    on_loop([&] { timer.reset(); });
  }

  Mailbox<Run> started;

 private:
  RunId start(RunSpec spec, RunEvents events) override {
    running_[++last_id_] = std::move(events);
    loop_.post([this, id = last_id_] {
      if (running_.contains(id)) running_.at(id).on_start();
    });
    started.put({last_id_, std::move(spec)});
    return last_id_;
  }
  void cancel(RunId run) override { running_.erase(run); }

  void on_loop(const std::function<void()>& task) {
    const auto done = std::make_shared<std::promise<void>>();
    const std::future<void> latch = done->get_future();
    loop_.post([&task, done] {
      task();
      done->set_value();
    });
    latch.wait();
  }

  EventLoop& loop_;
  RunId last_id_ = 0;
  std::map<RunId, RunEvents> running_;
};

}  // namespace shardlens::testing
