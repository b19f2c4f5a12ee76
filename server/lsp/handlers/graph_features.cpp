#include "server/lsp/handlers/graph_features.h"

#include <array>
#include <string_view>
#include <utility>

#include <nlohmann/json.hpp>

namespace shardlens::lsp {
namespace {

/// In the order of `GraphToken`. All are standard, so that every theme colours them.
constexpr std::array kTokenTypes = {"comment",   "keyword", "namespace",  "variable",
                                    "parameter", "type",    "enumMember", "function",
                                    "macro",     "number",  "string"};
static_assert(kTokenTypes.size() == static_cast<std::size_t>(GraphToken::kString) + 1);

std::string_view line_of(const GraphDocument& document, int number) {
  const bool exists = number >= 1 && std::cmp_less_equal(number, document.lines.size());
  return exists ? document.lines[number - 1].text : std::string_view();
}

Position position_of(const GraphDocument& document, Point point, PositionEncoding encoding) {
  return {point.line - 1,
          length_in(line_of(document, point.line).substr(0, point.column), encoding)};
}

Point point_in(const Session& session, const GraphDocument& document, const Json& params) {
  const auto position = params.at("position").get<Position>();
  const int line = std::min(position.line, static_cast<int>(document.lines.size())) + 1;
  const LineIndex text(line_of(document, line));
  return {line, text.point({0, position.character}, session.client.encoding).column};
}

PositionRange range_of_lines(const Session& session, const GraphDocument& document, int first,
                             int last) {
  const int end = static_cast<int>(line_of(document, last).size());
  return range_in_graph(document, {{first, 0}, {last, end}}, session.client.encoding);
}

int symbol_kind(GraphSection::Kind kind) {
  constexpr int kNamespace = 3;
  constexpr int kClass = 5;
  constexpr int kFunction = 12;
  constexpr int kArray = 18;
  switch (kind) {
    case GraphSection::Kind::kList:
      return kArray;
    case GraphSection::Kind::kModule:
      return kClass;
    case GraphSection::Kind::kRegion:
      return kNamespace;
    case GraphSection::Kind::kPhase:
    case GraphSection::Kind::kSubgraph:
      break;
  }
  return kFunction;
}

void for_each_section(const std::vector<GraphSection>& sections,
                      const std::function<void(const GraphSection&)>& visit) {
  for (const GraphSection& section : sections) {
    visit(section);
    for_each_section(section.children, visit);
  }
}

Json symbol_tree(const Session& session, const GraphDocument& document,
                 const std::vector<GraphSection>& sections) {
  Json symbols = Json::array();
  for (const GraphSection& section : sections) {
    symbols.push_back(
        {{"name", section.name},
         {"detail", section.detail},
         {"kind", symbol_kind(section.kind)},
         {"range", range_of_lines(session, document, section.first_line, section.last_line)},
         {"selectionRange",
          range_of_lines(session, document, section.first_line, section.first_line)},
         {"children", symbol_tree(session, document, section.children)}});
  }
  return symbols;
}

}  // namespace

Json graph_capabilities() {
  const Json legend = {{"tokenTypes", kTokenTypes}, {"tokenModifiers", Json::array()}};
  return {{"definitionProvider", true},
          {"foldingRangeProvider", true},
          {"documentSymbolProvider", true},
          {"semanticTokensProvider", {{"legend", legend}, {"full", true}}}};
}

PositionRange range_in_graph(const GraphDocument& document, const TextRange& range,
                             PositionEncoding encoding) {
  return {position_of(document, range.begin, encoding), position_of(document, range.end, encoding)};
}

Json graph_hover(const Session& session, const PrintedGraph& graph, const Json& params) {
  const auto hover = hover_in_graph(graph.document, point_in(session, graph.document, params));
  if (!hover) return nullptr;
  const char* kind = session.client.markdown ? "markdown" : "plaintext";
  return {{"contents", {{"kind", kind}, {"value", hover->markdown}}},
          {"range", range_in_graph(graph.document, hover->range, session.client.encoding)}};
}

Json graph_definition(const Session& session, const PrintedGraph& graph, const Json& params) {
  const auto source =
      source_of_line(graph.document, point_in(session, graph.document, params).line);
  return source ? session.location_json(session.sources.place(graph.provenance, *source)) : Json();
}

Json graph_semantic_tokens(const Session& session, const PrintedGraph& graph,
                           const Json& /*params*/) {
  std::vector<int> data;
  Position previous;
  int number = 0;
  for (const GraphLine& line : graph.document.lines) {
    ++number;
    for (const GraphSpan& span : line.spans) {
      const auto [start, end] = range_in_graph(
          graph.document, {{number, span.begin}, {number, span.end}}, session.client.encoding);
      if (start.line != previous.line) previous.character = 0;
      data.insert(data.end(), {start.line - previous.line, start.character - previous.character,
                               end.character - start.character, static_cast<int>(span.token), 0});
      previous = start;
    }
  }
  return {{"data", data}};
}

Json graph_folding_ranges(const Session& /*session*/, const PrintedGraph& graph,
                          const Json& /*params*/) {
  Json ranges = Json::array();
  for_each_section(graph.document.sections, [&](const GraphSection& section) {
    if (section.last_line == section.first_line) return;
    ranges.push_back({{"startLine", section.first_line - 1}, {"endLine", section.last_line - 1}});
  });
  return ranges;
}

Json graph_symbols(const Session& session, const PrintedGraph& graph, const Json& params) {
  const GraphDocument& document = graph.document;
  if (session.client.hierarchical_symbols) return symbol_tree(session, document, document.sections);
  Json symbols = Json::array();
  for_each_section(document.sections, [&](const GraphSection& section) {
    const Json location = {
        {"uri", params.at("textDocument").at("uri")},
        {"range", range_of_lines(session, document, section.first_line, section.last_line)}};
    symbols.push_back(
        {{"name", section.name}, {"kind", symbol_kind(section.kind)}, {"location", location}});
  });
  return symbols;
}

}  // namespace shardlens::lsp
