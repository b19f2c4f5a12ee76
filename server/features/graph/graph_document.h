#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "protocol/source_range.h"
#include "server/features/graph/graph_view.h"

/// A graph as text, for a terminal, a page or an editor:
///
///     const GraphDocument document = print_graph(view_graph(capture, options));
///
/// Points count as everywhere: lines from 1, columns in UTF-8 bytes from 0. Locations in the user's
/// code refer to the text that ran.
namespace shardlens {

enum class GraphToken : std::uint8_t {
  kComment,
  kKeyword,     ///< "forward", "inputs", a role.
  kSection,     ///< A module's path or a region's name.
  kVariable,    ///< A tensor.
  kParameter,   ///< A tensor that is an input of the graph.
  kType,        ///< "DTensor", "f32[8, 32]".
  kPlacement,   ///< "S(0)", a mesh axis.
  kOperator,    ///< "aten.mm".
  kCollective,  ///< A collective or a redistribution.
  kNumber,
  kString,
};

/// Highlighted text within one line.
struct GraphSpan {
  int begin = 0;  ///< Columns.
  int end = 0;
  GraphToken token = GraphToken::kComment;
  Id tensor = kNone;  ///< The tensor that it names, if any.
};

struct GraphLine {
  std::string text;              ///< Without a line break or any other control character.
  std::vector<GraphSpan> spans;  ///< In order, without overlap.
  Id node = kNone;               ///< The node that the line is, or is part of.
  Id subgraph = kNone;           ///< Whose node and tensors these are; kNone for the main graph.
  Id source = kNone;             ///< The trace's range of the code behind the line, if any.
};

/// An entry of the outline. Each is also a folding range.
struct GraphSection {
  enum class Kind : std::uint8_t { kList, kPhase, kModule, kRegion, kSubgraph };

  Kind kind = Kind::kList;
  std::string name;    ///< Never empty.
  std::string detail;  ///< Its class and totals.
  int first_line = 0;  ///< Its heading.
  int last_line = 0;   ///< Inclusive; the heading itself for folded layers.
  std::vector<GraphSection> children;
};

struct GraphDocument {
  GraphView view;
  std::vector<GraphLine> lines;  ///< Line `n` is `lines[n - 1]`.
  std::vector<GraphSection> sections;

  /// The lines, each ended by "\n"; with `color`, with a terminal's escape sequences.
  [[nodiscard]] std::string text(bool color = false) const;
};

/// The text is the same from run to run, and names no absolute path.
GraphDocument print_graph(GraphView view);

struct GraphHover {
  TextRange range;  ///< In the document.
  std::string markdown;
};

/// Describes the tensor under the point, else the line's node.
std::optional<GraphHover> hover_in_graph(const GraphDocument& document, Point point);

/// The user's code behind a line, if there is any.
std::optional<Location> source_of_line(const GraphDocument& document, int line);

struct GraphNodeLink {
  TextRange range;  ///< In the document.
  Phase phase = Phase::kForward;
};

/// The forward and backward nodes of the innermost expression around a point of the user's code
/// that has any, else those of the point's line; in the document's order. A point at an end of the
/// code behind the document's line `from`, where a jump from that line lands, means that code.
std::vector<GraphNodeLink> nodes_of_source(const GraphDocument& document, const std::string& file,
                                           Point point, int from = 0);

/// The node to go to: the first, or if the line `from` is in one of them, the first of the next
/// phase. Set-up comes last. Null without nodes.
const GraphNodeLink* next_node(const std::vector<GraphNodeLink>& nodes, int from);
/// The node that holds a line of the document, or null.
const GraphNodeLink* node_at(const std::vector<GraphNodeLink>& nodes, int line);

/// A unified diff of two ranks' documents, with their notes in place of their headers, or a line
/// that says that they are the same.
std::string diff_graphs(const GraphDocument& first, const GraphDocument& second, bool color);

}  // namespace shardlens
