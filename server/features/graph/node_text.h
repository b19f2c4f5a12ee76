#pragma once

#include <string>
#include <vector>

#include "server/analysis/graph/graph.h"
#include "server/features/graph/line_writer.h"

namespace shardlens {

/// Writes the tensors and nodes of one graph. Inside a layer, its own tensors and those of the
/// layers around it go by their short names.
class NodeText {
 public:
  explicit NodeText(const graph::Graph& graph);

  /// `layer` is where the line stands; kNone outside all layers.
  void write_name(LineWriter& out, Id tensor, Id layer) const;
  /// "DTensor(f32[8, 4], S(0))", or at local level "f32[4, 4] {S(0) on tp}".
  void write_type(LineWriter& out, Id tensor) const;
  /// "aten.mm(x, w)".
  void write_call(LineWriter& out, const graph::Node& node, Id layer) const;

  /// A node as one line, or with many results as one line for each and one for the call.
  [[nodiscard]] std::vector<GraphLine> lines_of(Id node, int indent) const;

  [[nodiscard]] std::string type_text(Id tensor) const;
  [[nodiscard]] std::string call_text(const graph::Node& node) const;

 private:
  void write_argument(LineWriter& out, const Argument& argument, const graph::Node& node,
                      Id layer) const;
  void write_collective(LineWriter& out, const graph::Node& node, const Collective& collective,
                        Id layer) const;
  void write_tensors(LineWriter& out, const std::vector<Id>& tensors, Id layer) const;

  const graph::Graph& graph_;
  const Trace& trace_;
  std::vector<Id> layers_;
  std::vector<bool> is_input_;
};

}  // namespace shardlens
