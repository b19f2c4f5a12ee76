#include "server/cli/output/excerpt.h"

#include <algorithm>

#include <fmt/format.h>

#include "server/cli/output/escape.h"

namespace shardlens::cli {
namespace {

constexpr int kMaxLines = 4;
constexpr std::size_t kMaxPartBytes = 160;

std::string shown(std::string_view source) {
  std::string text;
  for (const char character : printable_lines(source)) {
    text += character == '\t' ? "    " : std::string{character};
  }
  return text;
}

std::size_t character_start(std::string_view text, std::size_t at) {
  while (at > 0 && (text[at] & 0xc0) == 0x80) --at;
  return at;
}

std::string shown_start(std::string_view text) {
  if (text.size() <= kMaxPartBytes) return shown(text);
  return shown(text.substr(0, character_start(text, kMaxPartBytes))) + "...";
}

std::string shown_end(std::string_view text) {
  if (text.size() <= kMaxPartBytes) return shown(text);
  return "..." + shown(text.substr(character_start(text, text.size() - kMaxPartBytes)));
}

}  // namespace

std::string render_excerpt(const LineIndex& lines, const Underline& underline, int gutter,
                           const Palette& palette) {
  const Point begin = underline.range.begin;
  Point end = std::max(begin, underline.range.end);
  if (end.line > begin.line && end.column == 0) {
    end = {end.line - 1, static_cast<int>(lines.line(end.line - 1).size())};
  }
  const auto margin = [&](std::string_view number) {
    return palette(Ink::kBlue, fmt::format("{:>{}} |", number, gutter));
  };

  std::string text;
  for (int number = begin.line; number <= end.line; ++number) {
    if (number == begin.line + kMaxLines - 2 && end.line - begin.line >= kMaxLines) {
      text += margin("") + " ...\n";
      number = end.line;
    }
    const std::string_view line = lines.line(number);
    const std::size_t from = std::min<std::size_t>(
        line.size(), number == begin.line ? begin.column : line.find_first_not_of(" \t"));
    const std::size_t to =
        std::clamp<std::size_t>(number == end.line ? end.column : line.size(), from, line.size());
    const std::string before = shown_end(line.substr(0, from));
    const std::string inside = shown_start(line.substr(from, to - from));
    text += fmt::format("{} {}{}{}\n", margin(fmt::to_string(number)), before, inside,
                        shown_start(line.substr(to)));
    if (number != begin.line && number != end.line) continue;

    std::string marks(std::max(1, display_width(inside)), underline.mark);
    if (number == end.line && !underline.label.empty()) marks += " " + printable(underline.label);
    text += fmt::format("{} {}{}\n", margin(""), std::string(display_width(before), ' '),
                        palette(underline.ink, marks));
  }
  return text;
}

}  // namespace shardlens::cli
