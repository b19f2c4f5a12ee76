#include "server/syntax/statements.h"

#include <optional>

namespace shardlens::syntax {
namespace {

bool is_statement(const Node& node) {
  const std::string_view kind = node.kind();
  return kind.ends_with("_statement") || kind == "function_definition" ||
         kind == "class_definition" || kind == "decorator" || kind == "elif_clause" ||
         kind == "else_clause" || kind == "except_clause" || kind == "finally_clause" ||
         kind == "case_clause";
}

std::optional<TextRange> range_if_well_formed(const Node& statement) {
  TextRange range = statement.range();
  for (const Node& child : statement.children()) {
    if (child.contains_error()) return std::nullopt;
    if (!child.is_trivia()) range.end = child.range().end;
    if (child.kind() == ":") break;
  }
  return range;
}

}  // namespace

std::vector<Statement> statements(const Document& document) {
  std::vector<Statement> found;
  document.root().walk([&](const Node& node, int) {
    if (!is_statement(node)) return true;
    const auto range = range_if_well_formed(node);
    if (range) found.push_back({node, *range});
    return range != node.range();
  });
  return found;
}

Statement enclosing_statement(Node node) {
  while (node && !is_statement(node)) node = node.parent();
  if (!node) return {};
  return {node, range_if_well_formed(node).value_or(node.range())};
}

}  // namespace shardlens::syntax
