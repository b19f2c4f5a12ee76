#pragma once

#include <memory>
#include <optional>

#include "server/syntax/document.h"

namespace shardlens::syntax {

struct MappedRange {
  TextRange range;
  bool stale = false;  ///< The statement there was edited, beyond its layout and comments.

  bool operator==(const MappedRange&) const = default;
};

/// Carries places between the text that ran (old) and the text in the editor (new). It follows
/// inserted, deleted and moved lines and reformatting, and either text may have syntax errors.
/// Build one for each pair of versions: that compares the texts, and each look-up is then a few
/// binary searches. It never changes, a copy is cheap, and several threads may read it at once.
class RangeMap {
 public:
  RangeMap(const Document& old_document, const Document& new_document);

  /// None when nothing is left of the range. An empty range is carried as a place between tokens,
  /// and a range on line 0 (the whole file) stays as it is.
  [[nodiscard]] std::optional<MappedRange> to_new(const TextRange& range) const;
  [[nodiscard]] std::optional<MappedRange> to_old(const TextRange& range) const;

  /// The place of the character at `point`. Between texts that differ, white space has none, nor
  /// has what only one of them holds.
  [[nodiscard]] std::optional<Point> to_new(Point point) const;
  [[nodiscard]] std::optional<Point> to_old(Point point) const;

 private:
  struct Sides;
  std::shared_ptr<const Sides> sides_;  ///< Null when the texts are equal.
};

}  // namespace shardlens::syntax
