#pragma once

#include <utility>
#include <vector>

namespace shardlens::estimate {

/// The union of stretches of time.
class Intervals {
 public:
  using Interval = std::pair<double, double>;

  explicit Intervals(std::vector<Interval> intervals);

  /// How much of the time from `start` to `end` lies in them.
  [[nodiscard]] double within(double start, double end) const { return until(end) - until(start); }

 private:
  [[nodiscard]] double until(double time) const;

  std::vector<Interval> merged_;
  std::vector<double> before_;  ///< For each of them, the length of all earlier ones.
};

}  // namespace shardlens::estimate
