#include "server/syntax/expressions.h"

#include <algorithm>
#include <set>

#include "server/syntax/statements.h"

namespace shardlens::syntax {
namespace {

bool is_compound_expression(std::string_view kind) {
  static const std::set<std::string_view> kinds = {"attribute",
                                                   "call",
                                                   "subscript",
                                                   "binary_operator",
                                                   "unary_operator",
                                                   "not_operator",
                                                   "comparison_operator",
                                                   "boolean_operator",
                                                   "conditional_expression",
                                                   "augmented_assignment",
                                                   "await"};
  return kinds.contains(kind);
}

/// The expression that a bracket, a dot or an operator belongs to.
Node owner_of_punctuation(const Node& token) {
  if (token.kind() == ",") return {};
  Node owner = token.parent();
  if (owner.kind() == "argument_list") owner = owner.parent();
  owner = without_parentheses(owner);
  return is_compound_expression(owner.kind()) ? owner : Node();
}

Node owner_of_name(const Node& name) {
  const Node parent = name.parent();
  if (parent.kind() == "attribute" && parent.field("attribute") == name) return parent;
  if (parent.kind() == "keyword_argument" && parent.field("name") == name) {
    return without_parentheses(parent.field("value"));
  }
  return name;
}

void add_targets(const Node& pattern, Binding::Kind kind, std::vector<Binding>& found) {
  pattern.walk([&](const Node& node, int) {
    const std::string_view node_kind = node.kind();
    if (node_kind != "identifier" && node_kind != "attribute" && node_kind != "subscript") {
      return !node.is_error();
    }
    found.push_back({kind, std::string(node.text()), node.range(), node.range().end});
    return false;
  });
}

void add_annotated(const Node& target, const Node& annotation, Binding::Kind kind,
                   std::vector<Binding>& found) {
  const std::size_t before = found.size();
  add_targets(target, kind, found);
  if (annotation && found.size() > before) found.back().annotation_end = annotation.range().end;
}

void add_assigned(const Node& target, const Node& annotation, Node value,
                  std::vector<Binding>& found) {
  add_annotated(target, annotation, Binding::Kind::kAssignment, found);
  while (value.kind() == "assignment") value = value.field("right");
  if (!found.empty() && found.back().range == target.range()) {
    found.back().value = without_parentheses(value).range();
  }
}

void add_parameter(const Node& parameter, std::vector<Binding>& found) {
  Node name = parameter.field("name");
  if (!name) name = parameter.kind() == "typed_parameter" ? parameter.children()[0] : parameter;
  add_annotated(name, parameter.field("type"), Binding::Kind::kParameter, found);
}

}  // namespace

std::vector<Node> expressions_at(const Document& document, Point point) {
  const Node token = document.root().covering({point, {point.line, point.column + 1}});
  if (!token.range().contains(point)) return {};
  Node expression;
  if (token.kind() == "identifier") {
    expression = owner_of_name(token);
  } else if (!token.is_named()) {
    expression = owner_of_punctuation(token);
  }
  if (!expression) return {};

  std::vector<Node> found = {expression};
  const Node parent = expression.parent();
  if ((parent.kind() == "call" && parent.field("function") == expression) ||
      (parent.kind() == "augmented_assignment" && parent.field("left") == expression)) {
    found.push_back(parent);
  }
  return found;
}

Node without_parentheses(Node node) {
  while (node.kind() == "parenthesized_expression") {
    const std::vector<Node> inner = node.named_children();
    if (inner.size() != 1) break;
    node = inner[0];
  }
  return node;
}

std::vector<Binding> bindings(const Document& document) {
  using Kind = Binding::Kind;
  std::vector<Binding> found;
  document.root().walk([&](const Node& node, int) {
    const std::string_view kind = node.kind();
    if (kind == "assignment" && node.field("right")) {
      add_assigned(node.field("left"), node.field("type"), node.field("right"), found);
    } else if (kind == "augmented_assignment") {
      add_targets(node.field("left"), Kind::kAugmented, found);
    } else if (kind == "named_expression") {
      add_assigned(node.field("name"), {}, node.field("value"), found);
    } else if (kind == "as_pattern_target") {
      add_targets(node, Kind::kAssignment, found);
    } else if (kind == "for_statement" || kind == "for_in_clause") {
      add_targets(node.field("left"), Kind::kLoop, found);
    } else if (kind == "parameters" || kind == "lambda_parameters") {
      for (const Node& parameter : node.named_children()) add_parameter(parameter, found);
    }
    return true;
  });
  std::ranges::stable_sort(found, {}, &Binding::range);
  return found;
}

TextRange statement_at(const Document& document, Point point) {
  const Node token = document.root().covering({point, {point.line, point.column + 1}});
  const TextRange range = enclosing_statement(token).range;
  return range.contains(point) ? range : TextRange{};
}

std::vector<Comment> comments(const Document& document) {
  std::vector<Comment> found;
  document.root().walk([&](const Node& node, int) {
    if (node.kind() != "comment") return true;
    // The node would take in the CR of a CR LF.
    const Point begin = node.range().begin;
    const std::string_view line = document.line(begin.line);
    found.push_back({{begin, {begin.line, static_cast<int>(line.size())}},
                     std::string(line.substr(begin.column)),
                     line.find_first_not_of(" \t\f") == static_cast<std::size_t>(begin.column)});
    return false;
  });
  return found;
}

}  // namespace shardlens::syntax
