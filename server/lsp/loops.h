#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>

namespace shardlens::lsp {

/// A queue of tasks. Any thread may add to it; those that call `run` carry the tasks out.
class TaskLoop {
 public:
  TaskLoop();
  ~TaskLoop();
  TaskLoop(const TaskLoop&) = delete;
  TaskLoop& operator=(const TaskLoop&) = delete;

  void post(std::function<void()> task);
  void post_after(std::chrono::milliseconds delay, std::function<void()> task);

  /// Returns after `stop`. An exception of a task passes through; `run` may then be called again.
  void run();
  /// Carries out the tasks that are due, without waiting, and returns their number.
  std::size_t run_due();
  void stop();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Requests are answered on `main`, which has one thread. Slow work goes to `background`.
struct Loops {
  TaskLoop main;
  TaskLoop background;
};

/// Slow work of which only the newest matters: one job runs in the background and one waits, which
/// a newer one replaces. Use it on the main loop. Once it is destroyed, no result is delivered.
class LatestJob {
 public:
  /// Runs in the background, and returns what is then to be done on the main loop.
  using Job = std::function<std::function<void()>()>;

  explicit LatestJob(Loops& loops);

  void submit(Job job);
  /// Whether no job runs or waits. While the last result is delivered, it is already true.
  [[nodiscard]] bool idle() const;

 private:
  struct State;
  static void start(const std::shared_ptr<State>& state);

  std::shared_ptr<State> state_;
};

}  // namespace shardlens::lsp
