#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "protocol/source_range.h"

namespace shardlens {

/// What a column counts: bytes, UTF-16 code units, or code points (characters, to a person).
enum class PositionEncoding : std::uint8_t { kUtf8, kUtf16, kUtf32 };

/// A place in a text as LSP counts it: both from 0, `character` in some `PositionEncoding`.
struct Position {
  int line = 0;
  int character = 0;

  auto operator<=>(const Position&) const = default;
};

/// The length of UTF-8 `text` in the units of `encoding`.
int length_in(std::string_view text, PositionEncoding encoding);

/// The lines of a UTF-8 text, which must outlive the index.
///
/// Lines end with LF, CRLF or CR, as in both Python and LSP. A leading byte-order mark counts in
/// offsets and positions, but not in points. No conversion fails: a place outside the text moves to
/// the nearest end of the text or of its line, and one inside a character to that character's
/// start.
class LineIndex {
 public:
  explicit LineIndex(std::string_view text);

  /// At least 1: the empty line after a final line break counts.
  [[nodiscard]] int line_count() const { return static_cast<int>(starts_.size()); }
  /// Line `number` (from 1) without line break or byte-order mark; empty if there is no such line.
  [[nodiscard]] std::string_view line(int number) const;

  [[nodiscard]] std::size_t offset(Point point) const;
  [[nodiscard]] Point point_at(std::size_t offset) const;

  [[nodiscard]] Position position(Point point, PositionEncoding encoding) const;
  [[nodiscard]] Point point(Position position, PositionEncoding encoding) const;

  /// The column that people and reports count: in characters, from 1.
  [[nodiscard]] int character_column(Point point) const;

 private:
  [[nodiscard]] Point clamp(Point point) const;
  [[nodiscard]] int mark_length(int line, PositionEncoding encoding) const;

  std::string_view text_;
  std::vector<std::size_t> starts_;
};

}  // namespace shardlens
