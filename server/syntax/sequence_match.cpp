#include "server/syntax/sequence_match.h"

#include <algorithm>
#include <unordered_map>

namespace shardlens::syntax {
namespace {

/// Beyond this many cells, a stretch with no unique item in common counts as rewritten.
constexpr std::int64_t kLargestTable = 1 << 22;

struct Stretch {
  int left_begin, left_end, right_begin, right_end;
};

/// The items that `is_free` and that occur once on each side, in the order of the left side.
template <class IsFree>
Matches unique_pairs(Keys left, Keys right, const Stretch& stretch, IsFree is_free) {
  struct Seen {
    int on_left = 0, on_right = 0, right_position = 0;
  };
  std::unordered_map<std::uint64_t, Seen> seen;
  for (int i = stretch.left_begin; i < stretch.left_end; ++i) {
    if (is_free(true, i)) ++seen[left[i]].on_left;
  }
  for (int j = stretch.right_begin; j < stretch.right_end; ++j) {
    if (!is_free(false, j)) continue;
    Seen& item = seen[right[j]];
    ++item.on_right;
    item.right_position = j;
  }
  Matches pairs;
  for (int i = stretch.left_begin; i < stretch.left_end; ++i) {
    if (!is_free(true, i)) continue;
    const Seen& item = seen[left[i]];
    if (item.on_left == 1 && item.on_right == 1) pairs.emplace_back(i, item.right_position);
  }
  return pairs;
}

Matches longest_increasing(const Matches& pairs) {
  std::vector<int> tails;
  std::vector<int> previous(pairs.size(), -1);
  for (int i = 0; std::cmp_less(i, pairs.size()); ++i) {
    const auto place = std::ranges::lower_bound(tails, pairs[i].second, {},
                                                [&](int tail) { return pairs[tail].second; });
    if (place != tails.begin()) previous[i] = *(place - 1);
    if (place == tails.end()) {
      tails.push_back(i);
    } else {
      *place = i;
    }
  }
  Matches chain;
  for (int i = tails.empty() ? -1 : tails.back(); i >= 0; i = previous[i]) {
    chain.push_back(pairs[i]);
  }
  std::ranges::reverse(chain);
  return chain;
}

void add_longest_common(Keys left, Keys right, const Stretch& stretch, Matches& matches) {
  const int rows = stretch.left_end - stretch.left_begin;
  const int columns = stretch.right_end - stretch.right_begin;
  if (std::int64_t{rows} * columns > kLargestTable) return;
  const auto equal = [&](int i, int j) {
    return left[stretch.left_begin + i] == right[stretch.right_begin + j];
  };
  std::vector<int> table(static_cast<std::size_t>(rows + 1) * (columns + 1));
  const auto length = [&](int i, int j) -> int& { return table[i * (columns + 1) + j]; };
  for (int i = rows - 1; i >= 0; --i) {
    for (int j = columns - 1; j >= 0; --j) {
      length(i, j) =
          equal(i, j) ? length(i + 1, j + 1) + 1 : std::max(length(i + 1, j), length(i, j + 1));
    }
  }
  for (int i = 0, j = 0; i < rows && j < columns;) {
    if (equal(i, j)) {
      matches.emplace_back(stretch.left_begin + i++, stretch.right_begin + j++);
    } else if (length(i + 1, j) >= length(i, j + 1)) {
      ++i;
    } else {
      ++j;
    }
  }
}

Stretch whole(Keys left, Keys right) {
  return {0, static_cast<int>(left.size()), 0, static_cast<int>(right.size())};
}

}  // namespace

Matches match_in_order(Keys left, Keys right) {
  Matches matches;
  std::vector<Stretch> pending = {whole(left, right)};
  while (!pending.empty()) {
    Stretch stretch = pending.back();
    pending.pop_back();
    auto& [left_begin, left_end, right_begin, right_end] = stretch;
    if (left_begin == left_end || right_begin == right_end) continue;

    const Matches anchors =
        longest_increasing(unique_pairs(left, right, stretch, [](bool, int) { return true; }));
    if (anchors.empty()) {
      while (left_begin < left_end && right_begin < right_end &&
             left[left_begin] == right[right_begin]) {
        matches.emplace_back(left_begin++, right_begin++);
      }
      while (left_begin < left_end && right_begin < right_end &&
             left[left_end - 1] == right[right_end - 1]) {
        matches.emplace_back(--left_end, --right_end);
      }
      add_longest_common(left, right, stretch, matches);
      continue;
    }
    for (const auto& [i, j] : anchors) {
      pending.push_back({left_begin, i, right_begin, j});
      matches.emplace_back(i, j);
      left_begin = i + 1;
      right_begin = j + 1;
    }
    pending.push_back(stretch);
  }
  return matches;
}

Matches match_with_moves(Keys left, Keys right) {
  Matches matches = match_in_order(left, right);
  std::vector<bool> left_taken(left.size());
  std::vector<bool> right_taken(right.size());
  for (const auto& [i, j] : matches) left_taken[i] = right_taken[j] = true;

  const auto take = [&](int i, int j) {
    if (i < 0 || j < 0 || std::cmp_greater_equal(i, left.size()) ||
        std::cmp_greater_equal(j, right.size()) || left_taken[i] || right_taken[j] ||
        left[i] != right[j]) {
      return false;
    }
    left_taken[i] = right_taken[j] = true;
    matches.emplace_back(i, j);
    return true;
  };
  const auto is_free = [&](bool on_left, int i) {
    return !(on_left ? left_taken : right_taken)[i];
  };
  for (const auto& [i, j] : unique_pairs(left, right, whole(left, right), is_free)) {
    if (!take(i, j)) continue;
    for (int step = 1; take(i + step, j + step);) ++step;
    for (int step = 1; take(i - step, j - step);) ++step;
  }
  return matches;
}

}  // namespace shardlens::syntax
