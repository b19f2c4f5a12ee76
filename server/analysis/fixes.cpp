#include "server/analysis/fixes.h"

#include <set>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/syntax/statements.h"

namespace shardlens {
namespace {

constexpr std::string_view kModule = "torch.distributed.tensor";

/// How the file's imports name a placement class, through any module that exports it.
std::optional<std::string> imported_class(const syntax::Document& document, std::string_view name) {
  for (const std::string_view module :
       {kModule, std::string_view("torch.distributed.tensor.placement_types"),
        std::string_view("torch.distributed._tensor")}) {
    if (auto spelling = syntax::imported_spelling(document, module, name)) {
      return spelling;
    }
  }
  return std::nullopt;
}

std::string_view line_break_in(const syntax::Document& document) {
  return document.text().find("\r\n") == std::string::npos ? "\n" : "\r\n";
}

}  // namespace

std::optional<std::string> spell_placement_list(const Sources& sources, const std::string& file,
                                                std::span<const Placement> placements, Fix& fix) {
  const syntax::Document* document = sources.document(file);
  if (document == nullptr) {
    return std::nullopt;
  }
  std::set<std::string_view> missing;
  std::vector<std::string> items;
  for (const Placement& placement : placements) {
    std::string_view name = "Replicate";
    std::string argument;
    if (placement.kind == Placement::Kind::kShard) {
      name = "Shard";
      argument = std::to_string(placement.dim);
    } else if (placement.kind == Placement::Kind::kPartial) {
      name = "Partial";
      argument = placement.reduce == "sum" ? "" : fmt::format("\"{}\"", placement.reduce);
    }
    // Strided shards and masked or norm partials have no public spelling.
    if (!placement.text.empty() && placement.text != "R" && !placement.text.starts_with("S(") &&
        !placement.text.starts_with("P(")) {
      return std::nullopt;
    }
    const auto spelling = imported_class(*document, name);
    if (!spelling) {
      missing.insert(name);
    }
    items.push_back(fmt::format("{}({})", spelling.value_or(std::string(name)), argument));
  }
  if (!missing.empty()) {
    const Point point = syntax::import_insertion_point(*document);
    fix.edits.push_back({{file, {point, point}},
                         fmt::format("from {} import {}{}", kModule, fmt::join(missing, ", "),
                                     line_break_in(*document))});
  }
  return fmt::format("[{}]", fmt::join(items, ", "));
}

TextEdit set_only_argument(const std::string& file, const syntax::CallSite& call,
                           std::string_view keyword, std::string_view value) {
  const std::string argument = fmt::format("{}={}", keyword, value);
  if (!call.arguments.empty()) {
    return {{file, {call.arguments.front().range.begin, call.arguments.back().range.end}},
            argument};
  }
  const Point inside{call.parentheses.begin.line, call.parentheses.begin.column + 1};
  return {{file, {inside, inside}}, argument};
}

std::optional<TextEdit> call_on(const Sources& sources, const Location& expression,
                                std::string_view method_call) {
  const syntax::Node node = sources.node(expression);
  if (!node || node.range() != expression.range) {
    return std::nullopt;
  }
  const std::string_view kind = node.kind();
  if (kind == "identifier" || kind == "attribute" || kind == "call" || kind == "subscript" ||
      kind == "parenthesized_expression") {
    const Point end = expression.range.end;
    return TextEdit{{expression.file, {end, end}}, fmt::format(".{}", method_call)};
  }
  if (kind == "binary_operator" || kind == "unary_operator") {
    return TextEdit{expression, fmt::format("({}).{}", node.text(), method_call)};
  }
  return std::nullopt;
}

std::optional<TextEdit> insert_between(const Sources& sources, const Location& earlier,
                                       const Location& later, std::string_view statement) {
  const syntax::Statement first = syntax::enclosing_statement(sources.node(earlier));
  const syntax::Statement second = syntax::enclosing_statement(sources.node(later));
  if (!first.node || !second.node || first.node.parent() != second.node.parent() ||
      first.range.end.line >= second.range.begin.line) {
    return std::nullopt;
  }
  const syntax::Document& document = *sources.document(later.file);
  const Point start = second.range.begin;
  const std::string_view indent = document.line(start.line).substr(0, start.column);
  if (indent.find_first_not_of(" \t") != std::string_view::npos) {
    return std::nullopt;
  }
  return TextEdit{{later.file, {start, start}},
                  fmt::format("{}{}{}", statement, line_break_in(document), indent)};
}

}  // namespace shardlens
