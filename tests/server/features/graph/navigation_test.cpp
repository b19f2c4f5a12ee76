#include <catch2/catch.hpp>

#include "tests/server/features/graph/stack.h"

namespace shardlens {
namespace {

using Catch::Matchers::Contains;
using testing::point_of;

struct Printed : testing::Stack {
  Printed() {
    add_layers(3);
    step();
    shown = document();
  }

  [[nodiscard]] std::string text_of(const TextRange& range) const {
    return shown.lines.at(range.begin.line - 1)
        .text.substr(range.begin.column, range.end.column - range.begin.column);
  }

  GraphDocument shown;
};

TEST_CASE_METHOD(Printed, "a hover on a tensor tells its placement, origin and use") {
  const auto hover = hover_in_graph(shown, point_of(shown, "partial)"));
  REQUIRE(hover);
  CHECK(text_of(hover->range) == "partial");
  CHECK(hover->markdown ==
        "```text\n"
        "blocks.0.partial: DTensor(f32[8, 4], P(sum))\n"
        "tp (2)   Partial(sum)\n"
        "128 B in full\n"
        "from aten.mm(x, blocks.0.weight)\n"
        "used by 1 node\n"
        "```");
}

TEST_CASE_METHOD(Printed, "a hover on a call tells its operands, traffic, module and source") {
  const auto hover = hover_in_graph(shown, point_of(shown, "redistribute(partial)"));
  REQUIRE(hover);
  CHECK_THAT(hover->markdown, Contains("  blocks.0.partial: DTensor(f32[8, 4], P(sum))\n") &&
                                  Contains("reduce_scatter(sum) on tp, 128 B\n") &&
                                  Contains("forward in blocks.0 (Block)\nmodel.py:3 in forward\n"));
}

TEST_CASE_METHOD(Printed, "there is no hover in the header, in the margin or outside") {
  const int line = point_of(shown, "aten.mm").line;
  for (const Point point : {Point{1, 3}, {line, 0}, {line, 900}, {0, 0}, {9000, 0}}) {
    CHECK_FALSE(hover_in_graph(shown, point));
  }
}

TEST_CASE_METHOD(Printed, "a node leads to its expression, and a module to its forward") {
  const auto source = [&](std::string_view snippet, int skip = 0) {
    return source_of_line(shown, point_of(shown, snippet, skip).line);
  };
  const Location product{kFile, {{2, 14}, {2, 29}}};
  CHECK(source("aten.mm") == product);
  CHECK(source("blocks.2.weight.grad") == product);
  CHECK(source("blocks.0 (Block)").value().range.begin.line == 1);
  CHECK_FALSE(source("inputs:"));
  CHECK_FALSE(source_of_line(shown, 9000));
}

TEST_CASE_METHOD(Printed, "an expression leads to its forward and backward nodes") {
  const std::vector<GraphNodeLink> links = nodes_of_source(shown, kFile, {2, 16});
  REQUIRE(links.size() == 3);
  CHECK(links[0].phase == Phase::kForward);
  CHECK_THAT(text_of(links[0].range), Catch::Matchers::StartsWith("partial: "));
  CHECK(links[1].phase == Phase::kBackward);
  CHECK_THAT(text_of(links[1].range), Catch::Matchers::StartsWith("blocks.2.weight.grad: "));
  CHECK(nodes_of_source(shown, kFile, {2, 0}).size() == 3);
  CHECK(nodes_of_source(shown, kFile, {1, 0}).empty());
  CHECK(nodes_of_source(shown, "/project/other.py", {2, 16}).empty());
}

void check_nesting(const GraphDocument& document, const std::vector<GraphSection>& sections,
                   int above, int last) {
  for (const GraphSection& section : sections) {
    CAPTURE(section.name);
    CHECK(section.first_line > above);
    CHECK(section.last_line >= section.first_line);
    CHECK(section.last_line <= last);
    CHECK_THAT(document.lines.at(section.first_line - 1).text, Contains(section.name));
    check_nesting(document, section.children, section.first_line, section.last_line);
    above = section.last_line;
  }
}

TEST_CASE_METHOD(Printed, "the outline nests, and each entry folds the lines under its heading") {
  check_nesting(shown, shown.sections, 0, static_cast<int>(shown.lines.size()));
  const std::vector<GraphSection>& blocks = shown.sections.at(1).children.at(0).children;
  REQUIRE(blocks.size() == 2);
  CHECK(blocks[0].detail == "2 nodes, 1 collective, 128 B");
  CHECK(blocks[0].last_line == point_of(shown, "redistribute(partial)").line);
  CHECK(blocks[1].name == "blocks.1 to blocks.2");
  CHECK(blocks[1].first_line == blocks[1].last_line);
}

TEST_CASE_METHOD(Printed, "highlights are in order, and tell inputs from other tensors") {
  std::map<std::string, GraphToken> tokens;
  for (const GraphLine& line : shown.lines) {
    int done = 0;
    for (const GraphSpan& span : line.spans) {
      CHECK(std::exchange(done, span.end) <= span.begin);
      tokens[line.text.substr(span.begin, span.end - span.begin)] = span.token;
    }
    CHECK(std::cmp_less_equal(done, line.text.size()));
  }
  CHECK(tokens.at("blocks.0.weight") == GraphToken::kParameter);
  CHECK(tokens.at("partial") == GraphToken::kVariable);
  CHECK(tokens.at("P(sum)") == GraphToken::kPlacement);
  CHECK(tokens.at("aten.mm") == GraphToken::kOperator);
}

}  // namespace
}  // namespace shardlens
