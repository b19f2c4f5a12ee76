#include "protocol/line_index.h"

#include <algorithm>

namespace shardlens {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

bool continues_character(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U; }

/// A character's units are all counted on its first byte, except in UTF-8.
int units_of(char byte, PositionEncoding encoding) {
  if (encoding == PositionEncoding::kUtf8) return 1;
  if (continues_character(byte)) return 0;
  const bool surrogate_pair =
      encoding == PositionEncoding::kUtf16 && static_cast<unsigned char>(byte) >= 0xF0U;
  return surrogate_pair ? 2 : 1;
}

}  // namespace

int length_in(std::string_view text, PositionEncoding encoding) {
  int length = 0;
  for (const char byte : text) length += units_of(byte, encoding);
  return length;
}

LineIndex::LineIndex(std::string_view text) : text_(text) {
  starts_.push_back(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool lone_return = text[i] == '\r' && (i + 1 == text.size() || text[i + 1] != '\n');
    if (text[i] == '\n' || lone_return) starts_.push_back(i + 1);
  }
}

std::string_view LineIndex::line(int number) const {
  if (number < 1 || number > line_count()) return {};
  const std::size_t begin = starts_[number - 1];
  const std::size_t end = number < line_count() ? starts_[number] : text_.size();
  std::string_view line = text_.substr(begin, end - begin);
  if (line.ends_with('\n')) line.remove_suffix(1);
  if (line.ends_with('\r')) line.remove_suffix(1);
  return line;
}

std::size_t LineIndex::offset(Point point) const {
  point = clamp(point);
  return starts_[point.line - 1] + point.column;
}

Point LineIndex::point_at(std::size_t offset) const {
  offset = std::clamp(offset, starts_.front(), text_.size());
  const auto next = std::ranges::upper_bound(starts_, offset);
  return clamp({static_cast<int>(next - starts_.begin()), static_cast<int>(offset - *(next - 1))});
}

Position LineIndex::position(Point point, PositionEncoding encoding) const {
  point = clamp(point);
  const int length = length_in(line(point.line).substr(0, point.column), encoding);
  return {point.line - 1, mark_length(point.line, encoding) + length};
}

Point LineIndex::point(Position position, PositionEncoding encoding) const {
  if (position.line < 0) return {1, 0};
  if (position.line >= line_count()) return point_at(text_.size());
  const int number = position.line + 1;
  int units = mark_length(number, encoding);
  int column = 0;
  for (const char byte : line(number)) {
    units += units_of(byte, encoding);
    if (units > position.character) break;
    ++column;
  }
  return clamp({number, column});
}

int LineIndex::character_column(Point point) const {
  point = clamp(point);
  return length_in(line(point.line).substr(0, point.column), PositionEncoding::kUtf32) + 1;
}

Point LineIndex::clamp(Point point) const {
  if (point.line < 1) return {1, 0};
  if (point.line > line_count()) return {line_count(), static_cast<int>(line(line_count()).size())};
  const std::string_view text = line(point.line);
  const int size = static_cast<int>(text.size());
  int column = std::clamp(point.column, 0, size);
  while (column > 0 && column < size && continues_character(text[column])) --column;
  return {point.line, column};
}

int LineIndex::mark_length(int line, PositionEncoding encoding) const {
  return line == 1 ? length_in(text_.substr(0, starts_.front()), encoding) : 0;
}

}  // namespace shardlens
