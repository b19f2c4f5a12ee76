#pragma once

#include <compare>
#include <string>

namespace shardlens {

/// A place in a text as Python counts it: lines from 1, columns in UTF-8 bytes from 0, after any
/// byte-order mark. Only the front ends convert to what editors and people count.
struct Point {
  int line = 0;
  int column = 0;

  auto operator<=>(const Point&) const = default;
};

/// The text from `begin` up to, and without, `end`.
struct TextRange {
  Point begin;
  Point end;

  [[nodiscard]] bool contains(Point point) const { return begin <= point && point < end; }
  [[nodiscard]] bool contains(const TextRange& other) const {
    return begin <= other.begin && other.end <= end;
  }
  auto operator<=>(const TextRange&) const = default;
};

/// A range in a file. Line 0 means the file as a whole, and an empty path no file at all.
struct Location {
  std::string file;  ///< Absolute, with symbolic links resolved.
  TextRange range;

  auto operator<=>(const Location&) const = default;
};

}  // namespace shardlens
