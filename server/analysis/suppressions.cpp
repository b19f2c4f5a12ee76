#include "server/analysis/suppressions.h"

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include "server/syntax/expressions.h"

namespace shardlens {
namespace {

constexpr std::string_view kMarker = "shardlens:";
constexpr std::string_view kBlanks = " \t";
constexpr auto kNowhere = std::string_view::npos;

/// A part of a comment's text.
struct Span {
  std::size_t begin = 0;
  std::size_t end = 0;
};

struct Directive {
  Span whole;  ///< From its `#` on.
  std::vector<Span> rules;
};

/// It may follow another tool's: `# noqa  # shardlens: ignore[graph-break]`.
std::optional<Directive> parse_directive(std::string_view comment) {
  const auto skip_blanks = [&](std::size_t at) {
    return std::min(comment.find_first_not_of(kBlanks, at), comment.size());
  };
  const std::size_t marker = comment.find(kMarker);
  const std::size_t hash = marker == kNowhere ? kNowhere : comment.rfind('#', marker);
  if (hash == kNowhere || skip_blanks(hash + 1) != marker) {
    return std::nullopt;
  }
  constexpr std::string_view kIgnore = "ignore";
  const std::size_t verb = skip_blanks(marker + kMarker.size());
  if (!comment.substr(verb).starts_with(kIgnore)) {
    return std::nullopt;
  }
  Directive directive{.whole = {hash, verb + kIgnore.size()}};
  const std::size_t open = skip_blanks(directive.whole.end);
  if (open == comment.size() || comment[open] == '#') {
    return directive;
  }
  const std::size_t close = comment.find(']', open);
  if (comment[open] != '[' || close == kNowhere) {
    return std::nullopt;
  }
  directive.whole.end = close + 1;
  for (std::size_t begin = comment.find_first_not_of(", \t", open + 1); begin < close;) {
    const std::size_t end = comment.find_first_of(", \t]", begin);
    directive.rules.push_back({begin, end});
    begin = comment.find_first_not_of(", \t", end);
  }
  return directive.rules.empty() ? std::nullopt : std::optional(directive);
}

TextRange statement_of(const syntax::Document& document, const syntax::Comment& comment) {
  for (int number = comment.range.begin.line; number <= document.line_count(); ++number) {
    const std::string_view line = document.line(number);
    const std::size_t code = line.find_first_not_of(kBlanks);
    if (code != kNowhere && line[code] != '#') {
      return syntax::statement_at(document, {number, static_cast<int>(code)});
    }
  }
  return {};
}

/// The whole directive, with the reason that follows it and the blanks or the line around it.
TextRange removal_of(const syntax::Document& document, const syntax::Comment& comment, Span whole) {
  const auto [line, column] = comment.range.begin;
  const int begin = column + static_cast<int>(whole.begin);
  if (const std::size_t next = comment.text.find('#', whole.end); next != kNowhere) {
    return {{line, begin}, {line, column + static_cast<int>(next)}};
  }
  const std::size_t kept = document.line(line).substr(0, begin).find_last_not_of(kBlanks);
  if (kept == kNowhere && line < document.line_count()) {
    return {{line, 0}, {line + 1, 0}};
  }
  return {{line, static_cast<int>(kept + 1)}, comment.range.end};
}

bool covers(const Suppression& suppression, const Location& location) {
  const int line = location.range.begin.line;
  return suppression.name.file == location.file &&
         (line == suppression.name.range.begin.line ||
          (line > 0 && suppression.statement.begin.line <= line &&
           line <= suppression.statement.end.line));
}

}  // namespace

Suppressions::Suppressions(const Sources& sources) : sources_(sources) {
  for (const std::string& path : sources.files_with(kMarker)) {
    const syntax::Document& document = *sources.document(path);
    for (const syntax::Comment& comment : syntax::comments(document)) {
      const auto directive = parse_directive(comment.text);
      if (!directive) {
        continue;
      }
      const auto range_of = [&](Span span) {
        const Point start = comment.range.begin;
        return TextRange{{start.line, start.column + static_cast<int>(span.begin)},
                         {start.line, start.column + static_cast<int>(span.end)}};
      };
      Suppression suppression{.name = {path, range_of(directive->whole)},
                              .removal = removal_of(document, comment, directive->whole),
                              .statement = statement_of(document, comment)};
      const std::vector<Span>& rules = directive->rules;
      if (rules.empty()) {
        suppressions_.push_back(suppression);
      }
      for (std::size_t index = 0; index < rules.size(); ++index) {
        const Span name = rules[index];
        suppression.rule = comment.text.substr(name.begin, name.end - name.begin);
        suppression.name.range = range_of(name);
        if (rules.size() > 1) {
          suppression.removal = range_of(index == 0 ? Span{name.begin, rules[1].begin}
                                                    : Span{rules[index - 1].end, name.end});
        }
        suppressions_.push_back(suppression);
      }
    }
  }
}

bool Suppressions::hide(const Diagnostic& diagnostic) {
  bool hidden = false;
  for (Suppression& suppression : suppressions_) {
    const bool named = suppression.rule == diagnostic.rule ||
                       (suppression.rule.empty() && diagnostic.rule != "unused-suppression");
    if (named && covers(suppression, diagnostic.location)) {
      suppression.used = hidden = true;
    }
  }
  return hidden;
}

std::optional<Fix> Suppressions::fix_for(const Diagnostic& diagnostic) const {
  const Location& location = diagnostic.location;
  const syntax::Document* document = sources_.document(location.file);
  if (document == nullptr || location.range.begin.line == 0) {
    return std::nullopt;
  }
  const auto insert = [&](Point point, std::string text) {
    return Fix{fmt::format("Suppress {} here", diagnostic.rule),
               {{{location.file, {point, point}}, std::move(text)}}};
  };
  for (const Suppression& suppression : suppressions_) {
    if (!suppression.rule.empty() && covers(suppression, location)) {
      return insert(suppression.name.range.end, ", " + diagnostic.rule);
    }
  }
  // Only the last line of a statement is sure to end outside a string and without a backslash.
  const TextRange statement = syntax::statement_at(*document, location.range.begin);
  if (statement.begin == statement.end) {
    return std::nullopt;
  }
  const int line = statement.end.line;
  return insert({line, static_cast<int>(document->line(line).size())},
                fmt::format("  # shardlens: ignore[{}]", diagnostic.rule));
}

}  // namespace shardlens
