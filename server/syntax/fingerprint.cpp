#include "server/syntax/fingerprint.h"

#include <string>
#include <utility>
#include <vector>

#include "server/syntax/hash.h"

namespace shardlens::syntax {
namespace {

/// The kind of a node, the same with and without optional parentheses.
std::string_view loose_kind(std::string_view kind) {
  if (kind == "expression_list") return "tuple";
  if (kind == "pattern_list") return "tuple_pattern";
  return kind;
}

/// Python reads every line break as LF, also inside a string.
std::string with_line_feeds(std::string_view text) {
  std::string result;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i, 2) != "\r\n") result += text[i] == '\r' ? '\n' : text[i];
  }
  return result;
}

}  // namespace

std::uint64_t fingerprint(const Document& document) {
  Hash hash;
  if (has_syntax_errors(document)) return hash.add(with_line_feeds(document.text())).value();
  document.root().walk([&](const Node& node, int depth) {
    if (node.is_trivia()) {
      if (node.text().find("shardlens:") != std::string_view::npos) {
        const Point begin = node.range().begin;
        const std::string_view line = document.line(begin.line);
        const bool alone = std::cmp_equal(line.find_first_not_of(" \t"), begin.column);
        hash.add(alone).add(line.substr(begin.column));
      }
      return false;
    }
    const bool is_token = depth > 0 && (node.kind() == "string" || !node.has_children());
    hash.add(depth).add(node.kind());
    if (is_token && node.is_named()) hash.add(with_line_feeds(node.text()));
    return !is_token;
  });
  return hash.value();
}

std::uint64_t loose_fingerprint(const Node& node, const TextRange& range) {
  struct Ancestor {
    std::string_view kind;
    int level = 0;  ///< Its depth, not counting parentheses.
  };
  std::vector<Ancestor> ancestors;
  Hash hash;
  node.walk([&](const Node& part, int depth) {
    if (part.is_trivia() || part.range().begin >= range.end || part.range().end <= range.begin) {
      return false;
    }
    ancestors.resize(depth);
    const Ancestor parent = depth > 0 ? ancestors.back() : Ancestor{};
    const std::string_view kind = part.kind();
    // The tree says what these mean, except that `x[0,]` is not `x[0]`.
    const bool ignored = kind == "parenthesized_expression" || kind == "(" || kind == ")" ||
                         kind == "string_end" || (kind == "," && parent.kind != "subscript");
    ancestors.push_back({kind, parent.level + (ignored ? 0 : 1)});
    if (ignored) return true;

    const bool is_token =
        !part.has_children() || kind == "string_content" || kind == "format_specifier";
    std::string_view text = is_token ? part.text() : "";
    if (kind == "string_start") text = text.substr(0, text.find_first_of("'\""));
    hash.add(parent.level).add(loose_kind(kind)).add(with_line_feeds(text));
    return !is_token;
  });
  return hash.value();
}

}  // namespace shardlens::syntax
