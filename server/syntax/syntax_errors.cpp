#include <algorithm>
#include <set>

#include "server/syntax/document.h"
#include "server/syntax/statements.h"

namespace shardlens::syntax {
namespace {

std::vector<TextRange> grammar_errors(const Document& document) {
  std::vector<TextRange> errors;
  document.root().walk([&](const Node& node, int) {
    if (!node.contains_error()) return false;
    // A missing line break or indent is no node of its own.
    const bool innermost =
        node.is_error() || std::ranges::none_of(node.children(), &Node::contains_error);
    if (innermost) errors.push_back(node.range());
    return !innermost;
  });
  return errors;
}

int indentation_of(std::string_view line) {
  constexpr int kTabStop = 8;
  int width = 0;
  for (const char character : line) {
    if (character == ' ') {
      ++width;
    } else if (character == '\t') {
      width += kTabStop - width % kTabStop;
    } else if (character == '\f') {
      width = 0;
    } else {
      break;
    }
  }
  return width;
}

/// Python's rules for line breaks and indentation, which the grammar does not enforce: it reads
/// `x =` and the next line as one statement, and takes a missing body for an empty one.
class LayoutChecker {
 public:
  explicit LayoutChecker(const Document& document) : document_(document) {
    for (const Statement& statement : statements(document)) starts_.insert(statement.range.begin);
  }

  std::vector<TextRange> errors() && {
    document_.root().walk([&](const Node& node, int depth) {
      if (node.is_trivia()) return false;
      const bool is_token = node.kind() == "string" || !node.has_children();
      if (is_token && depth > 0 && !node.text().empty()) take(node);
      return !is_token;
    });
    if (previous_.kind() == ":") errors_.push_back(previous_.range());
    return std::move(errors_);
  }

 private:
  void take(const Node& token) {
    if (starts_logical_line(token)) {
      if (!starts_.contains(token.range().begin)) {
        errors_.push_back((previous_ ? previous_ : token).range());
      } else if (!indent_to(indentation_of(document_.line(token.range().begin.line)))) {
        errors_.push_back(token.range());
      }
    }
    const std::string_view kind = token.kind();
    if (kind == "(" || kind == "[" || kind == "{") ++brackets_;
    if (kind == ")" || kind == "]" || kind == "}") --brackets_;
    previous_ = token;
  }

  [[nodiscard]] bool starts_logical_line(const Node& token) const {
    if (!previous_) return true;
    const Point end = previous_.range().end;
    if (brackets_ > 0 || token.range().begin.line == end.line) return false;
    const std::string_view line = document_.line(end.line);
    return !line.ends_with('\\') || line.find('#', end.column) != std::string_view::npos;
  }

  bool indent_to(int width) {
    const bool deeper = width > indents_.back();
    while (width < indents_.back()) indents_.pop_back();
    const bool known = width == indents_.back();
    if (!known) indents_.push_back(width);
    return previous_.kind() == ":" ? deeper : known;
  }

  const Document& document_;
  std::set<Point> starts_;
  std::vector<int> indents_{0};
  int brackets_ = 0;
  Node previous_;
  std::vector<TextRange> errors_;
};

}  // namespace

std::vector<TextRange> syntax_errors(const Document& document) {
  if (document.root().contains_error()) return grammar_errors(document);
  return LayoutChecker(document).errors();
}

}  // namespace shardlens::syntax
