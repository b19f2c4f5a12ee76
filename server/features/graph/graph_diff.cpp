#include <algorithm>
#include <functional>
#include <iterator>
#include <ranges>
#include <span>

#include <fmt/core.h>

#include "server/features/graph/graph_document.h"
#include "server/features/graph/line_writer.h"
#include "server/syntax/sequence_match.h"

namespace shardlens {
namespace {

constexpr int kContextLines = 3;

struct DiffLine {
  char sign = ' ';
  const std::string* text = nullptr;
  int left = 0;  ///< How many lines of each side precede it.
  int right = 0;
};

std::span<const GraphLine> without_header(const GraphDocument& document) {
  const std::size_t header =
      document.sections.empty() ? document.lines.size() : document.sections.front().first_line - 1;
  return std::span(document.lines).subspan(header);
}

/// One more op renumbers all later tensors of its name, which is no difference of its own.
std::string without_suffixes(const GraphLine& line) {
  std::string text = line.text;
  for (const GraphSpan& span : line.spans | std::views::reverse) {
    std::string_view name = std::string_view(line.text).substr(span.begin, span.end - span.begin);
    name = name.substr(0, name.rfind(".grad"));
    const std::size_t mark = name.find_last_not_of("0123456789");
    if (span.tensor != kNone && mark < name.size() - 1 && name[mark] == '_') {
      text.erase(span.begin + mark, name.size() - mark);
    }
  }
  return text;
}

std::vector<std::uint64_t> keys_of(std::span<const GraphLine> lines, bool exact) {
  std::vector<std::uint64_t> keys;
  for (const GraphLine& line : lines) {
    keys.push_back(std::hash<std::string>{}(exact ? line.text : without_suffixes(line)));
  }
  return keys;
}

std::vector<DiffLine> align(std::span<const GraphLine> left, std::span<const GraphLine> right) {
  const bool exact = keys_of(left, false) == keys_of(right, false);
  syntax::Matches matches = syntax::match_in_order(keys_of(left, exact), keys_of(right, exact));
  std::ranges::sort(matches);
  matches.emplace_back(left.size(), right.size());
  std::vector<DiffLine> lines;
  int at_left = 0;
  int at_right = 0;
  for (const auto& [next_left, next_right] : matches) {
    for (; at_left < next_left; ++at_left) {
      lines.push_back({'-', &left[at_left].text, at_left, at_right});
    }
    for (; at_right < next_right; ++at_right) {
      lines.push_back({'+', &right[at_right].text, at_left, at_right});
    }
    if (at_left < std::ssize(left)) {
      lines.push_back({' ', &left[at_left].text, at_left, at_right});
      ++at_left;
      ++at_right;
    }
  }
  return lines;
}

std::string print_hunk(std::span<const DiffLine> hunk, int left_header, int right_header,
                       bool color) {
  const auto without = [&](char sign) {
    return std::ssize(hunk) - std::ranges::count(hunk, sign, &DiffLine::sign);
  };
  std::string text = fmt::format("@@ -{},{} +{},{} @@\n", left_header + hunk.front().left + 1,
                                 without('+'), right_header + hunk.front().right + 1, without('-'));
  for (const DiffLine& line : hunk) {
    text += color && line.sign != ' '
                ? fmt::format("\x1b[{}m{}{}\x1b[0m\n", line.sign == '-' ? 31 : 32, line.sign,
                              *line.text)
                : fmt::format("{}{}\n", line.sign, *line.text);
  }
  return text;
}

std::string notes_of(const GraphView& view) {
  std::string text;
  for (const std::string& note : view.notes) {
    text += LineWriter().remark(fmt::format("rank {}: {}", view.options.rank, note)).line.text;
    text += '\n';
  }
  return text;
}

}  // namespace

std::string diff_graphs(const GraphDocument& first, const GraphDocument& second, bool color) {
  const auto left = without_header(first);
  const auto right = without_header(second);
  const std::vector<DiffLine> lines = align(left, right);
  const auto count = static_cast<int>(lines.size());
  std::string hunks;
  for (int index = 0; index < count; ++index) {
    if (lines[index].sign == ' ') {
      continue;
    }
    const int begin = std::max(0, index - kContextLines);
    int last_change = index;
    for (; index < count && index <= last_change + (2 * kContextLines) + 1; ++index) {
      last_change = lines[index].sign == ' ' ? last_change : index;
    }
    const int end = std::min(count, last_change + kContextLines + 1);
    hunks += print_hunk(std::span(lines).subspan(begin, end - begin),
                        static_cast<int>(first.lines.size() - left.size()),
                        static_cast<int>(second.lines.size() - right.size()), color);
    index = end - 1;
  }
  const int left_rank = first.view.options.rank;
  const int right_rank = second.view.options.rank;
  const std::string notes = notes_of(first.view) + notes_of(second.view);
  if (hunks.empty()) {
    return fmt::format("{}ranks {} and {} have the same graph ({})\n", notes, left_rank, right_rank,
                       first.view.path);
  }
  return fmt::format("{}--- rank {} ({})\n+++ rank {} ({})\n{}", notes, left_rank, first.view.path,
                     right_rank, second.view.path, hunks);
}

}  // namespace shardlens
