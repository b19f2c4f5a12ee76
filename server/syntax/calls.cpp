#include "server/syntax/calls.h"

#include <algorithm>

namespace shardlens::syntax {
namespace {

CallArgument describe_argument(const Node& node) {
  CallArgument argument{.range = node.range(), .value = node.range()};
  if (node.kind() == "keyword_argument") {
    argument.keyword = node.field("name").text();
    argument.value = node.field("value").range();
  } else if (node.kind() == "list_splat" || node.kind() == "dictionary_splat") {
    argument.splat = true;
    argument.value = node.named_children().front().range();
  }
  return argument;
}

CallSite describe_call(const Node& call) {
  const Node callee = call.field("function");
  const Node arguments = call.field("arguments");
  CallSite site{.range = call.range(),
                .callee = std::string(callee.text()),
                .callee_range = callee.range(),
                .parentheses = arguments.range(),
                .bare_generator = arguments.kind() == "generator_expression"};
  const Node name = callee.kind() == "identifier" ? callee : callee.field("attribute");
  site.name = name.text();
  site.name_range = name.range();
  if (const Node receiver = callee.field("object")) site.receiver = receiver.range();
  for (const Node& argument :
       site.bare_generator ? std::vector{arguments} : arguments.named_children()) {
    site.arguments.push_back(describe_argument(argument));
  }
  return site;
}

std::string dotted_name(const Node& node) {
  std::string name(node.text());
  std::erase_if(name, [](char character) {
    return std::string_view(" \t\r\n\\").find(character) != std::string_view::npos;
  });
  return name;
}

bool is_import(const Node& node) {
  return node.kind() == "import_statement" || node.kind() == "import_from_statement" ||
         node.kind() == "future_import_statement";
}

void add_imports(const Node& statement, bool top_level, std::vector<Import>& found) {
  const Node module = statement.field("module_name");
  for (const Node& child : statement.named_children()) {
    if (child == module) continue;
    Import item{.name = dotted_name(child.kind() == "aliased_import" ? child.field("name") : child),
                .alias = std::string(child.field("alias").text()),
                .range = child.range(),
                .statement = statement.range(),
                .top_level = top_level};
    if (statement.kind() == "import_statement") {
      std::swap(item.module, item.name);
    } else {
      item.module = module ? dotted_name(module) : "__future__";
    }
    found.push_back(std::move(item));
  }
}

bool is_docstring(const Node& statement) {
  return statement.kind() == "expression_statement" &&
         statement.children().front().kind().ends_with("string");
}

}  // namespace

const CallArgument* CallSite::keyword(std::string_view keyword) const {
  const auto found = std::ranges::find(arguments, keyword, &CallArgument::keyword);
  return found == arguments.end() ? nullptr : &*found;
}

std::optional<CallSite> call_at(const Document& document, const TextRange& range) {
  for (Node node = document.root().covering(range); node && node.range().end == range.end;
       node = node.parent()) {
    if (node.kind() != "call") continue;
    if (node.contains_error()) break;
    return describe_call(node);
  }
  return std::nullopt;
}

std::vector<StringLiteral> string_literals(const Document& document) {
  std::vector<StringLiteral> found;
  document.root().walk([&](const Node& node, int) {
    if (node.kind() != "string" || node.contains_error()) return true;
    const std::vector<Node> parts = node.children();
    const TextRange content{parts.front().range().end, parts.back().range().begin};
    const std::string_view text = document.slice(content);
    const std::string_view opening = parts.front().text();
    const bool raw = opening.find_first_of("rR") != std::string_view::npos;
    const bool plain = opening.find_first_of("fFtTbB") == std::string_view::npos &&
                       (raw || text.find('\\') == std::string_view::npos);
    found.push_back(
        {node.range(), content, std::string(text), plain, node.parent().field("key") == node});
    return true;
  });
  return found;
}

std::vector<Import> imports(const Document& document) {
  std::vector<Import> found;
  document.root().walk([&](const Node& node, int depth) {
    if (!is_import(node)) return true;
    if (!node.contains_error()) add_imports(node, depth == 1, found);
    return false;
  });
  return found;
}

std::optional<std::string> imported_spelling(const Document& document, std::string_view module,
                                             std::string_view name) {
  std::optional<std::string> through_module;
  for (const Import& item : imports(document)) {
    if (!item.top_level) continue;
    if (item.module == module && (item.name == name || item.name == "*")) {
      return item.alias.empty() ? std::string(name) : item.alias;
    }
    if (module == (item.name.empty() ? item.module : item.module + "." + item.name)) {
      const std::string& written = item.name.empty() ? item.module : item.name;
      through_module = (item.alias.empty() ? written : item.alias) + "." + std::string(name);
    }
  }
  return through_module;
}

Point import_insertion_point(const Document& document) {
  int line = 1;
  bool first = true;
  for (const Node& node : document.root().children()) {
    if (node.is_trivia()) {
      // Only the comments that open the file, such as `#!`, must stay above.
      if (first && node.range().begin.line == line) ++line;
      continue;
    }
    if (!is_import(node) && !(first && is_docstring(node))) break;
    line = node.range().end.line + 1;
    first = false;
  }
  return {line, 0};
}

}  // namespace shardlens::syntax
