#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "protocol/lsp_types.h"
#include "server/lsp/provenance.h"
#include "server/syntax/range_map.h"

namespace shardlens::lsp {

/// Longer files are not parsed, and runs do not see their unsaved text.
inline constexpr std::size_t kMaxSourceBytes = std::size_t{4} << 20U;

/// One version of a file as the user sees it, and the way between it and the texts that ran. It is
/// parsed only once it differs from one of those. Use it on the main loop.
class SourceText {
 public:
  explicit SourceText(std::string text) : text_(std::move(text)), lines_(text_) {}
  SourceText(const SourceText&) = delete;
  SourceText& operator=(const SourceText&) = delete;

  [[nodiscard]] const std::string& text() const { return text_; }
  /// The text without a byte-order mark.
  [[nodiscard]] std::string_view code() const {
    return std::string_view(text_).substr(lines_.offset({1, 0}));
  }
  [[nodiscard]] const LineIndex& lines() const { return lines_; }
  [[nodiscard]] bool too_long() const { return text_.size() > kMaxSourceBytes; }

  /// The text with `range` replaced.
  [[nodiscard]] std::string edited(const PositionRange& range, std::string_view replacement,
                                   PositionEncoding encoding) const;

  /// Whether it differs from `ran` in more than comments and layout.
  [[nodiscard]] bool differs_from(const RanFile& ran) const;
  /// Where `range` of the text that ran is now; none when it is gone.
  [[nodiscard]] std::optional<syntax::MappedRange> carry(const RanFile& ran,
                                                         const TextRange& range) const;
  /// Where `point` was in the text that ran.
  [[nodiscard]] std::optional<Point> trace_back(const RanFile& ran, Point point) const;

 private:
  struct Comparison {
    syntax::Document ran;
    bool identical = false;
    std::optional<syntax::RangeMap> map;
  };

  Comparison& compare(const RanFile& ran) const;
  const RanFile& parsed() const;
  const syntax::RangeMap& map_of(Comparison& comparison) const;

  std::string text_;
  LineIndex lines_;
  mutable std::optional<RanFile> parsed_;
  mutable std::vector<Comparison> comparisons_;
};

}  // namespace shardlens::lsp
