#include "server/syntax/range_map.h"

#include <algorithm>
#include <span>

#include "server/syntax/alignment.h"

namespace shardlens::syntax {

struct RangeMap::Sides {
  std::vector<AlignedToken> old_tokens;
  std::vector<AlignedToken> new_tokens;
};

namespace {

using Tokens = std::span<const AlignedToken>;

/// Carries places from one text to the other.
class Direction {
 public:
  Direction(Tokens from, Tokens to) : from_(from), to_(to) {}

  [[nodiscard]] std::optional<Point> carry(Point point) const {
    const int token = first_ending_after(point);
    if (!is_paired(token) || !from_[token].range.contains(point)) return std::nullopt;
    return shifted(token, point);
  }

  [[nodiscard]] std::optional<MappedRange> carry(const TextRange& range) const {
    const int first = first_ending_after(range.begin);
    int last = first - 1;
    while (exists(last + 1) && from_[last + 1].range.begin < range.end) ++last;
    if (last < first || range.begin == range.end) return carry_gap(range, first);

    int first_paired = -1;
    int last_paired = -1;
    bool has_word = false;
    bool kept_word = false;
    bool stale = false;
    for (int i = first; i <= last; ++i) {
      const bool is_word = from_[i].kind == AlignedToken::Kind::kWord;
      has_word |= is_word;
      stale |= from_[i].stale;
      if (!is_paired(i)) continue;
      kept_word |= is_word;
      // Statements inside the range may have changed places.
      if (first_paired < 0 || from_[i].partner < from_[first_paired].partner) first_paired = i;
      if (last_paired < 0 || from_[i].partner > from_[last_paired].partner) last_paired = i;
    }
    // Brackets and commas alone are found again in any code.
    if (first_paired < 0 || (has_word && !kept_word)) return std::nullopt;

    TextRange carried{partner(first_paired).range.begin, partner(last_paired).range.end};
    if (first_paired == first) {
      carried.begin = carry_edge(first, range.begin);
    } else if (stale) {
      carried.begin = replacement_edge(first, -1, first_paired).begin;
    }
    if (last_paired == last) {
      carried.end = carry_edge(last, range.end);
    } else if (stale) {
      carried.end = replacement_edge(last, 1, last_paired).end;
    }
    return MappedRange{carried, stale};
  }

 private:
  [[nodiscard]] bool exists(int token) const {
    return token >= 0 && std::cmp_less(token, from_.size());
  }
  [[nodiscard]] bool is_paired(int token) const {
    return exists(token) && from_[token].partner >= 0;
  }
  [[nodiscard]] const AlignedToken& partner(int token) const { return to_[from_[token].partner]; }

  [[nodiscard]] int first_ending_after(Point point) const {
    const auto found = std::ranges::upper_bound(
        from_, point, {}, [](const AlignedToken& token) { return token.range.end; });
    return static_cast<int>(found - from_.begin());
  }

  /// `point`, which is on the token's line, at the same distance from the token's partner.
  [[nodiscard]] Point shifted(int token, Point point) const {
    const Point begin = partner(token).range.begin;
    return {begin.line, std::max(0, begin.column + point.column - from_[token].range.begin.column)};
  }

  /// Carries a place inside `token` or in the white space beside it, but never into a neighbour.
  [[nodiscard]] Point carry_edge(int token, Point point) const {
    const int lines_away = point.line - from_[token].range.begin.line;
    Point carried =
        lines_away == 0 && point.column > 0
            ? shifted(token, point)
            : Point{std::max(1, partner(token).range.begin.line + lines_away), point.column};
    if (point == from_[token].range.begin) return partner(token).range.begin;
    const int other = from_[token].partner;
    if (other > 0) carried = std::max(carried, to_[other - 1].range.end);
    if (std::cmp_less(other + 1, to_.size()))
      carried = std::min(carried, to_[other + 1].range.begin);
    return carried;
  }

  /// The token that took the place of `edge`, the edited first (`side` -1) or last token of a
  /// range. `kept` is the outermost token on that side that is still there.
  [[nodiscard]] TextRange replacement_edge(int edge, int side, int kept) const {
    const int outside = edge + side;
    int other = from_[kept].partner;
    const int line = to_[other].range.begin.line;
    const bool reaches_end_of_line =
        !exists(outside) || from_[outside].range.begin.line != from_[edge].range.begin.line;
    if (!reaches_end_of_line && !is_paired(outside)) return to_[other].range;
    for (int next = other + side;
         next >= 0 && std::cmp_less(next, to_.size()) && to_[next].partner < 0 &&
         to_[next].range.begin.line == line && to_[next].kind != AlignedToken::Kind::kComment;
         next += side) {
      other = next;
    }
    return to_[other].range;
  }

  /// A range that holds no token; `next` is the token after its beginning.
  [[nodiscard]] std::optional<MappedRange> carry_gap(const TextRange& range, int next) const {
    const int previous = next - 1;
    const auto is_on_line = [&](int token) {
      return exists(token) && from_[token].range.begin.line == range.begin.line;
    };
    const bool touches_previous = exists(previous) && from_[previous].range.end == range.begin;
    const bool inside_next = exists(next) && from_[next].range.contains(range.begin);
    const bool prefers_previous =
        touches_previous || (!inside_next && (is_on_line(previous) || !is_on_line(next)));
    for (const int token :
         {prefers_previous ? previous : next, prefers_previous ? next : previous}) {
      if (!is_paired(token)) continue;
      return MappedRange{{carry_edge(token, range.begin), carry_edge(token, range.end)},
                         is_on_line(token) && from_[token].stale};
    }
    return std::nullopt;
  }

  Tokens from_;
  Tokens to_;
};

}  // namespace

RangeMap::RangeMap(const Document& old_document, const Document& new_document) {
  if (old_document.text() == new_document.text()) return;
  auto [old_tokens, new_tokens] = align(old_document, new_document);
  sides_ = std::make_shared<Sides>(Sides{std::move(old_tokens), std::move(new_tokens)});
}

std::optional<MappedRange> RangeMap::to_new(const TextRange& range) const {
  if (!sides_ || range.begin.line == 0) return MappedRange{range};
  return Direction(sides_->old_tokens, sides_->new_tokens).carry(range);
}

std::optional<MappedRange> RangeMap::to_old(const TextRange& range) const {
  if (!sides_ || range.begin.line == 0) return MappedRange{range};
  return Direction(sides_->new_tokens, sides_->old_tokens).carry(range);
}

std::optional<Point> RangeMap::to_new(Point point) const {
  return sides_ ? Direction(sides_->old_tokens, sides_->new_tokens).carry(point) : point;
}

std::optional<Point> RangeMap::to_old(Point point) const {
  return sides_ ? Direction(sides_->new_tokens, sides_->old_tokens).carry(point) : point;
}

}  // namespace shardlens::syntax
