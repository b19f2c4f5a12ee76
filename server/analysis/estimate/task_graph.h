#pragma once

#include <initializer_list>
#include <utility>
#include <vector>

namespace shardlens::estimate {

/// Tasks that each take a time, and start as soon as those that they follow have ended.
class TaskGraph {
 public:
  using Task = int;
  /// It ends at time 0.
  static constexpr Task kOrigin = 0;

  Task add(double seconds, std::initializer_list<Task> after);
  /// Makes `task` wait for `earlier`, which may have been added after it.
  void follow(Task task, Task earlier) { edges_.emplace_back(earlier, task); }
  double& seconds(Task task) { return times_[task].seconds; }

  /// Computes the times, again after a change. False if tasks wait for each other in a cycle.
  bool schedule();
  [[nodiscard]] double start(Task task) const { return times_[task].start; }
  [[nodiscard]] double end(Task task) const { return start(task) + times_[task].seconds; }

 private:
  struct Time {
    double seconds = 0;
    double start = 0;
  };

  std::vector<Time> times_{1};
  std::vector<std::pair<Task, Task>> edges_;
};

}  // namespace shardlens::estimate
