#include "server/features/difference.h"

#include <algorithm>
#include <array>
#include <sstream>

namespace shardlens {
namespace {

constexpr std::size_t kMaxCodeBytes = 80;

using Calls = std::map<CollectiveKey, std::int64_t>;

/// What two calls must share, beside phase, axis and kind, to be taken for the same one.
struct Likeness {
  bool site;
  bool module;
  bool size;

  [[nodiscard]] CollectiveKey blur(CollectiveKey key) const {
    if (!site) key.site = {};
    if (!module) key.module.clear();
    if (!size) key.bytes = 0;
    return key;
  }
};

/// From the surest to the loosest.
constexpr std::array kLikenesses = {
    Likeness{.site = true, .module = true, .size = true},
    Likeness{.site = false, .module = true, .size = true},
    Likeness{.site = true, .module = false, .size = true},
    Likeness{.site = true, .module = true, .size = false},
    Likeness{.site = false, .module = false, .size = true},
};

/// Takes the calls that are alike off both sides, and notes those of them that grew.
void pair_off(Calls& now, Calls& before, Likeness likeness, std::vector<Increase>& increases) {
  std::multimap<CollectiveKey, Calls::value_type*> partners;
  for (auto& entry : before) partners.emplace(likeness.blur(entry.first), &entry);
  for (auto& [key, count] : now) {
    const auto [first, last] = partners.equal_range(likeness.blur(key));
    for (auto partner = first; partner != last && count > 0; ++partner) {
      auto& [old_key, old_count] = *partner->second;
      const std::int64_t paired = std::min(count, old_count);
      count -= paired;
      old_count -= paired;
      if (paired > 0 && key.bytes > old_key.bytes)
        increases.push_back({key, paired, old_key.bytes});
    }
  }
}

Traffic traffic_of_calls(const CollectiveKey& key, std::int64_t count) {
  // Call by call, so that rounding does not depend on how the calls are spread over lines.
  const Traffic one = traffic_of({.kind = key.kind,
                                  .axis = key.axis,
                                  .group_size = key.group_size,
                                  .count = 1,
                                  .bytes = key.bytes},
                                 {});
  return {.count = count, .bytes = count * one.bytes, .moved = count * one.moved};
}

}  // namespace

std::string code_at(const LineIndex& lines, const TextRange& range) {
  const auto [begin, end] = range;
  std::string code;
  for (int number = begin.line; number <= end.line && code.size() < kMaxCodeBytes; ++number) {
    std::string_view line = lines.line(number);
    if (number == end.line) line = line.substr(0, end.column);
    if (number == begin.line) line.remove_prefix(std::min<std::size_t>(begin.column, line.size()));
    std::istringstream words{std::string(line)};
    for (std::string word; code.size() < kMaxCodeBytes && words >> word && word[0] != '#';) {
      const bool joined = code.empty() || code.ends_with('(') || word.starts_with(')');
      code += joined ? word : ' ' + word;
    }
  }
  return code;
}

Difference subtract(const TargetBaseline& now, const TargetBaseline& before) {
  Difference difference;
  for (const auto& [key, count] : now.collectives) {
    difference.axes[key.axis].now += traffic_of_calls(key, count);
  }
  for (const auto& [key, count] : before.collectives) {
    difference.axes[key.axis].before += traffic_of_calls(key, count);
  }
  Calls unpaired = now.collectives;
  Calls unpaired_before = before.collectives;
  for (const Likeness likeness : kLikenesses) {
    pair_off(unpaired, unpaired_before, likeness, difference.increases);
  }
  for (const auto& [key, count] : unpaired) {
    if (count > 0) difference.increases.push_back({key, count});
  }
  return difference;
}

}  // namespace shardlens
