#include "server/lsp/source_text.h"

#include <algorithm>

#include "server/syntax/fingerprint.h"

namespace shardlens::lsp {
namespace {

constexpr std::size_t kKeptComparisons = 8;

}  // namespace

std::string SourceText::edited(const PositionRange& range, std::string_view replacement,
                               PositionEncoding encoding) const {
  const auto offset = [&](Position position) -> std::size_t {
    // No point lies before a byte-order mark.
    return position == Position{} ? 0 : lines_.offset(lines_.point(position, encoding));
  };
  const std::size_t begin = offset(std::min(range.start, range.end));
  const std::size_t end = offset(std::max(range.start, range.end));
  return std::string(text_).replace(begin, end - begin, replacement);
}

bool SourceText::differs_from(const RanFile& ran) const {
  return !compare(ran).identical && (too_long() || parsed().fingerprint != ran.fingerprint);
}

std::optional<syntax::MappedRange> SourceText::carry(const RanFile& ran,
                                                     const TextRange& range) const {
  Comparison& comparison = compare(ran);
  if (comparison.identical) return syntax::MappedRange{range};
  return too_long() ? std::nullopt : map_of(comparison).to_new(range);
}

std::optional<Point> SourceText::trace_back(const RanFile& ran, Point point) const {
  Comparison& comparison = compare(ran);
  if (comparison.identical) return point;
  return too_long() ? std::nullopt : map_of(comparison).to_old(point);
}

SourceText::Comparison& SourceText::compare(const RanFile& ran) const {
  // Copies of a document share their text, so its address identifies them.
  for (Comparison& known : comparisons_) {
    if (&known.ran.text() == &ran.document.text()) return known;
  }
  if (comparisons_.size() == kKeptComparisons) comparisons_.erase(comparisons_.begin());
  comparisons_.push_back({.ran = ran.document, .identical = code() == ran.document.text()});
  return comparisons_.back();
}

const RanFile& SourceText::parsed() const {
  if (!parsed_) {
    const syntax::Document document{std::string(code())};
    parsed_ = RanFile{document, syntax::fingerprint(document)};
  }
  return *parsed_;
}

const syntax::RangeMap& SourceText::map_of(Comparison& comparison) const {
  if (!comparison.map) comparison.map.emplace(comparison.ran, parsed().document);
  return *comparison.map;
}

}  // namespace shardlens::lsp
