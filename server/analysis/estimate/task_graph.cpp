#include "server/analysis/estimate/task_graph.h"

#include <algorithm>
#include <cstddef>

namespace shardlens::estimate {

TaskGraph::Task TaskGraph::add(double seconds, std::initializer_list<Task> after) {
  const auto task = static_cast<Task>(times_.size());
  times_.push_back({seconds});
  for (const Task earlier : after) follow(task, earlier);
  return task;
}

bool TaskGraph::schedule() {
  // The edges that leave a task form a list, which starts at `first` and goes on through `next`.
  std::vector<int> first(times_.size(), -1);
  std::vector<int> next(edges_.size());
  std::vector<int> awaited(times_.size());
  for (int edge = 0; edge < std::ssize(edges_); ++edge) {
    next[edge] = std::exchange(first[edges_[edge].first], edge);
    ++awaited[edges_[edge].second];
  }
  std::vector<Task> ready;
  for (Task task = 0; task < std::ssize(times_); ++task) {
    times_[task].start = 0;
    if (awaited[task] == 0) ready.push_back(task);
  }
  for (std::size_t done = 0; done < ready.size(); ++done) {
    const Task task = ready[done];
    for (int edge = first[task]; edge >= 0; edge = next[edge]) {
      const Task later = edges_[edge].second;
      times_[later].start = std::max(times_[later].start, end(task));
      if (--awaited[later] == 0) ready.push_back(later);
    }
  }
  return ready.size() == times_.size();
}

}  // namespace shardlens::estimate
