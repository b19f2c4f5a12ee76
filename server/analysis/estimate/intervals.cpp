#include "server/analysis/estimate/intervals.h"

#include <algorithm>

namespace shardlens::estimate {

Intervals::Intervals(std::vector<Interval> intervals) {
  if (!std::ranges::is_sorted(intervals)) std::ranges::sort(intervals);
  for (const auto& [start, end] : intervals) {
    if (!merged_.empty() && start <= merged_.back().second) {
      merged_.back().second = std::max(merged_.back().second, end);
      continue;
    }
    before_.push_back(
        merged_.empty() ? 0 : before_.back() + merged_.back().second - merged_.back().first);
    merged_.emplace_back(start, end);
  }
}

double Intervals::until(double time) const {
  const auto begun =
      std::ranges::upper_bound(merged_, time, {}, &Interval::first) - merged_.begin();
  if (begun == 0) return 0;
  const auto& [start, end] = merged_[begun - 1];
  return before_[begun - 1] + std::min(time, end) - start;
}

}  // namespace shardlens::estimate
