#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "protocol/source_range.h"
#include "server/syntax/node.h"

namespace shardlens::syntax {

/// One parsed version of a Python file. Any text parses: what is broken becomes error nodes.
/// It never changes, a copy is cheap, and several threads may read it at once. Its nodes and the
/// views that it returns are valid as long as any copy lives.
class Document {
 public:
  /// `text` is UTF-8 without a byte-order mark. Lines end with LF, CR LF or CR.
  explicit Document(std::string text);

  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] Node root() const;

  /// At least 1; a final line break starts one more, empty line.
  [[nodiscard]] int line_count() const;
  /// Without its line break; empty when there is no such line.
  [[nodiscard]] std::string_view line(int number) const;
  /// A point past the end of its line, or outside the text, counts as the nearest one inside.
  [[nodiscard]] std::size_t offset_of(Point point) const;
  [[nodiscard]] Point point_at(std::size_t offset) const;
  [[nodiscard]] std::string_view slice(const TextRange& range) const;

 private:
  std::shared_ptr<const ParsedText> parsed_;
};

/// Where the text is broken, in order; empty for well-formed code. Only Python has the last word:
/// the grammar accepts a few things that Python refuses, and may not know its newest syntax.
std::vector<TextRange> syntax_errors(const Document& document);
inline bool has_syntax_errors(const Document& document) { return !syntax_errors(document).empty(); }

}  // namespace shardlens::syntax
