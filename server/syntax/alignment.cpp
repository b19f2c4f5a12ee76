#include "server/syntax/alignment.h"

#include <algorithm>
#include <cctype>

#include "server/syntax/fingerprint.h"
#include "server/syntax/hash.h"
#include "server/syntax/sequence_match.h"
#include "server/syntax/statements.h"

namespace shardlens::syntax {
namespace {

using Kind = AlignedToken::Kind;

bool is_word_byte(unsigned char byte) {
  return std::isalnum(byte) != 0 || byte == '_' || byte > 127;
}

void add_tokens_of_line(std::string_view line, int number, std::vector<AlignedToken>& tokens) {
  char quote = 0;
  for (std::size_t begin = 0, end = 0; begin < line.size(); begin = end) {
    const char first = line[begin];
    end = begin + 1;
    if (first == ' ' || first == '\t' || first == '\f') continue;
    if (first == '\\') {
      if (end < line.size() && (line[end] == quote || line[end] == '\\')) ++end;
      continue;
    }
    Kind kind = Kind::kMark;
    const bool is_quote = first == '"' || first == '\'';
    if (is_quote && (quote == 0 || quote == first)) {
      quote = quote == 0 ? first : '\0';
    } else if (first == '#' && quote == 0) {
      kind = Kind::kComment;
      end = line.size();
    } else if (is_word_byte(first)) {
      kind = Kind::kWord;
      while (end < line.size() && is_word_byte(line[end])) ++end;
    }
    tokens.push_back({{{number, static_cast<int>(begin)}, {number, static_cast<int>(end)}},
                      kind,
                      Hash().add(is_quote ? "\"" : line.substr(begin, end - begin)).value()});
  }
}

/// A statement with the comment after it, or one line of what did not parse.
struct Unit {
  int begin = 0, end = 0;  ///< Its tokens.
  Statement statement;
  int partner = -1;
};

struct Side {
  explicit Side(const Document& parsed) : document(parsed) {
    for (int line = 1; line <= document.line_count(); ++line) {
      add_tokens_of_line(document.line(line), line, tokens);
    }
    const std::vector<Statement> all = statements(document);
    auto next = all.begin();
    for (int i = 0; std::cmp_less(i, tokens.size()); ++i) {
      const Point begin = tokens[i].range.begin;
      while (next != all.end() && next->range.end <= begin) ++next;
      const bool inside = next != all.end() && next->range.contains(begin);
      if (inside ? units.empty() || units.back().statement.node != next->node : starts_line(i)) {
        units.push_back({.begin = i, .statement = inside ? *next : Statement{}});
      }
      units.back().end = i + 1;
    }
  }

  [[nodiscard]] bool starts_line(int token) const {
    return token == 0 || tokens[token - 1].range.begin.line != tokens[token].range.begin.line;
  }

  [[nodiscard]] bool ends_line(int token) const {
    return std::cmp_equal(token + 1, tokens.size()) || starts_line(token + 1) ||
           tokens[token + 1].kind == Kind::kComment;
  }

  /// Blind to the marks that formatters add and remove, and to comments after code.
  [[nodiscard]] std::vector<std::uint64_t> unit_keys() const {
    std::vector<std::uint64_t> keys;
    for (const Unit& unit : units) {
      Hash hash;
      for (int i = unit.begin; i < unit.end; ++i) {
        const AlignedToken& token = tokens[i];
        const bool optional = token.kind == Kind::kComment ||
                              (token.kind == Kind::kMark &&
                               document.slice(token.range).find_first_of("(),;'\"") == 0);
        if (!optional || unit.end == unit.begin + 1) hash.add(token.key);
      }
      keys.push_back(hash.value());
    }
    return keys;
  }

  [[nodiscard]] bool is_unpaired(int unit) const {
    return unit >= 0 && std::cmp_less(unit, units.size()) && units[unit].partner < 0 &&
           !compared[unit];
  }

  const Document& document;
  std::vector<AlignedToken> tokens;
  std::vector<Unit> units;
  std::vector<bool> compared;  ///< For each unit, whether its tokens have been compared.
};

/// The units from `first` to `last`, both included.
struct Run {
  int first = 0, last = 0;
};

void pair_tokens(Side& left, Run left_run, Side& right, Run right_run) {
  const auto keys_of = [](Side& side, Run run) {
    std::fill(side.compared.begin() + run.first, side.compared.begin() + run.last + 1, true);
    std::vector<std::uint64_t> keys;
    for (int i = side.units[run.first].begin; i < side.units[run.last].end; ++i) {
      keys.push_back(side.tokens[i].key);
    }
    return keys;
  };
  const auto pair = [&](int i, int j) {
    i += left.units[left_run.first].begin;
    j += right.units[right_run.first].begin;
    left.tokens[i].partner = j;
    right.tokens[j].partner = i;
  };
  const auto left_keys = keys_of(left, left_run);
  const auto right_keys = keys_of(right, right_run);
  if (left_keys == right_keys) {
    for (int i = 0; std::cmp_less(i, left_keys.size()); ++i) pair(i, i);
  } else {
    for (const auto& [i, j] : match_in_order(left_keys, right_keys)) pair(i, j);
  }
}

Run unpaired_run_around(const Side& side, int unit) {
  Run run{unit, unit};
  while (side.is_unpaired(run.first - 1)) --run.first;
  while (side.is_unpaired(run.last + 1)) ++run.last;
  return run;
}

/// Compares each edited stretch with the one that has the same neighbour in the other text.
void pair_edited_stretches(Side& left, Side& right) {
  for (int unit = 0; std::cmp_less(unit, left.units.size()); ++unit) {
    if (!left.is_unpaired(unit)) continue;
    const Run run = unpaired_run_around(left, unit);
    const int after_previous = run.first == 0 ? 0 : left.units[run.first - 1].partner + 1;
    const int before_next = std::cmp_equal(run.last + 1, left.units.size())
                                ? static_cast<int>(right.units.size()) - 1
                                : left.units[run.last + 1].partner - 1;
    const int other = right.is_unpaired(after_previous) ? after_previous : before_next;
    if (right.is_unpaired(other)) pair_tokens(left, run, right, unpaired_run_around(right, other));
    unit = run.last;
  }
}

/// Whether the unit's code stands in the other text token by token, on lines of its own.
bool is_repeated_exactly(const Side& side, const Unit& unit, const Side& other) {
  int previous = -1;
  for (int i = unit.begin; i < unit.end; ++i) {
    const AlignedToken& token = side.tokens[i];
    if (token.kind == Kind::kComment && i > unit.begin) continue;
    if (token.partner < 0 || (previous < 0 && !other.starts_line(token.partner))) return false;
    for (int between = previous + 1; previous >= 0 && between < token.partner; ++between) {
      if (other.tokens[between].kind != Kind::kComment) return false;
    }
    previous = token.partner;
  }
  return other.ends_line(previous);
}

bool is_unchanged(const Side& side, const Unit& unit, const Side& other) {
  const Statement& here = unit.statement;
  const Statement there = unit.partner < 0 ? Statement{} : other.units[unit.partner].statement;
  if (!here.node || !there.node) return is_repeated_exactly(side, unit, other);
  return side.document.slice(here.range) == other.document.slice(there.range) ||
         loose_fingerprint(here.node, here.range) == loose_fingerprint(there.node, there.range);
}

void mark_unchanged(Side& side, const Side& other) {
  for (const Unit& unit : side.units) {
    const bool stale = !is_unchanged(side, unit, other);
    for (int i = unit.begin; i < unit.end; ++i) side.tokens[i].stale = stale;
  }
}

}  // namespace

std::pair<std::vector<AlignedToken>, std::vector<AlignedToken>> align(const Document& left,
                                                                      const Document& right) {
  Side one(left);
  Side other(right);
  one.compared.resize(one.units.size());
  other.compared.resize(other.units.size());
  for (const auto& [i, j] : match_with_moves(one.unit_keys(), other.unit_keys())) {
    one.units[i].partner = j;
    other.units[j].partner = i;
    pair_tokens(one, {i, i}, other, {j, j});
  }
  pair_edited_stretches(one, other);
  mark_unchanged(one, other);
  mark_unchanged(other, one);
  return {std::move(one.tokens), std::move(other.tokens)};
}

}  // namespace shardlens::syntax
