#include "server/features/graph/node_text.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/graph/layers.h"
#include "server/features/graph/wording.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

using graph::Node;

constexpr std::size_t kMostResultsOnALine = 2;
constexpr std::size_t kMostOperandsListed = 4;
constexpr std::size_t kMostItemsListed = 12;
/// With more arguments than this, nobody knows them by position.
constexpr std::size_t kMostBareArguments = 4;

std::string spell_real(double number) {
  const std::string text = fmt::format("{}", number);
  return std::isfinite(number) && text.find_first_of(".e") == std::string::npos ? text + ".0"
                                                                                : text;
}

/// What every factory is passed. The device is the simulation's, so it would mislead.
bool is_boilerplate(const Argument& argument) {
  return argument.keyword && (argument.name == "device" || argument.name == "pin_memory" ||
                              argument.kind == Argument::Kind::kNull ||
                              (argument.kind == Argument::Kind::kNamed &&
                               (argument.text == "strided" || argument.text == "preserve_format")));
}

bool needs_name(const Argument& argument, const Call& call) {
  if (argument.name.empty() || argument.kind == Argument::Kind::kTensor) {
    return argument.keyword;
  }
  const auto positional = std::ranges::count(call.arguments, false, &Argument::keyword);
  const bool holds_tensors =
      !argument.items.empty() && argument.items.front().kind == Argument::Kind::kTensor;
  return argument.keyword || argument.kind == Argument::Kind::kBool ||
         argument.kind == Argument::Kind::kNull ||
         (std::cmp_greater(positional, kMostBareArguments) && !holds_tensors);
}

/// Lists `count` items, or of more than `most` the first two and the last.
template <typename Write>
void write_items(LineWriter& out, std::size_t count, std::size_t most, const Write& write) {
  const std::size_t leading = count > most ? 2 : count;
  for (std::size_t index = 0; index < leading; ++index) {
    out.plain(index == 0 ? "" : ", ");
    write(index);
  }
  if (leading < count) {
    out.plain(fmt::format(", ...{} more, ", count - leading - 1));
    write(count - 1);
  }
}

}  // namespace

NodeText::NodeText(const graph::Graph& graph)
    : graph_(graph),
      trace_(*graph.trace),
      layers_(graph::find_layers(trace_)),
      is_input_(graph.tensors.size()) {
  for (const graph::Port& input : graph.inputs) {
    is_input_[input.tensor] = true;
  }
}

void NodeText::write_name(LineWriter& out, Id tensor, Id layer) const {
  const graph::Tensor& named = graph_.tensors[tensor];
  const bool in_scope = named.layer == kNone || named.layer == layer ||
                        (layer != kNone && trace_.modules[layer].path.starts_with(
                                               trace_.modules[named.layer].path + '.'));
  out.token(is_input_[tensor] ? GraphToken::kParameter : GraphToken::kVariable,
            in_scope ? named.name : graph_.qualified_name(tensor), tensor);
}

void NodeText::write_type(LineWriter& out, Id tensor) const {
  const TensorType& type = trace_.types[graph_.tensors[tensor].type];
  if (type.is_dtensor()) {
    out.token(GraphToken::kType, "DTensor").plain("(").token(GraphToken::kType, spell_shape(type));
    out.plain(", ").token(GraphToken::kPlacement, spell_placements(type)).plain(")");
    return;
  }
  out.token(GraphToken::kType, spell_shape(type));
  if (const Id placed = graph_.tensors[tensor].placed; placed != kNone) {
    out.plain(" {");
    out.token(GraphToken::kPlacement, spell_placements_on_axes(trace_, trace_.types[placed]));
    out.plain("}");
  }
}

void NodeText::write_tensors(LineWriter& out, const std::vector<Id>& tensors, Id layer) const {
  write_items(out, tensors.size(), kMostOperandsListed,
              [&](std::size_t index) { write_name(out, tensors[index], layer); });
}

void NodeText::write_argument(LineWriter& out, const Argument& argument, const Node& node,
                              Id layer) const {
  switch (argument.kind) {
    case Argument::Kind::kNull:
      out.token(GraphToken::kKeyword, "None");
      break;
    case Argument::Kind::kBool:
      out.token(GraphToken::kKeyword, argument.integer != 0 ? "True" : "False");
      break;
    case Argument::Kind::kInteger:
      out.token(GraphToken::kNumber, argument.integer == std::numeric_limits<std::int64_t>::max()
                                         ? "sys.maxsize"
                                         : std::to_string(argument.integer));
      break;
    case Argument::Kind::kFloat:
      out.token(GraphToken::kNumber, spell_real(argument.real));
      break;
    case Argument::Kind::kString:
      out.token(GraphToken::kString, '"' + argument.text + '"');
      break;
    case Argument::Kind::kList:
      out.plain("[");
      write_items(out, argument.items.size(), kMostItemsListed, [&](std::size_t index) {
        write_argument(out, argument.items[index], node, layer);
      });
      out.plain("]");
      break;
    case Argument::Kind::kTensor:
      write_name(out, node.inputs[argument.integer], layer);
      break;
    case Argument::Kind::kGroup:
      out.token(GraphToken::kPlacement, spell_group(trace_.groups[argument.integer]));
      break;
    case Argument::Kind::kNamed:
      out.plain(argument.text);
      break;
  }
}

void NodeText::write_collective(LineWriter& out, const Node& node, const Collective& collective,
                                Id layer) const {
  const bool in_place = collective.kind == CollectiveKind::kAllReduce ||
                        collective.kind == CollectiveKind::kReduce ||
                        collective.kind == CollectiveKind::kBroadcast;
  const std::vector<Id> targets = in_place ? std::vector<Id>() : node.writes;
  std::vector<Id> sent = node.inputs;
  std::erase_if(sent, [&](Id input) { return std::ranges::count(targets, input) > 0; });
  write_tensors(out, sent, layer);
  out.plain(sent.empty() ? "" : ", ");
  if (!targets.empty()) {
    write_tensors(out.plain(targets.size() > 1 ? "out=[" : "out="), targets, layer);
    out.plain(targets.size() > 1 ? "], " : ", ");
  }
  out.plain("on=").token(GraphToken::kPlacement, spell_group(trace_.groups[collective.group]));
  out.plain(collective.reduce.empty() ? "" : ", op=" + collective.reduce);
  out.plain(collective.peer < 0 ? "" : fmt::format(", peer={}", collective.peer));
}

void NodeText::write_call(LineWriter& out, const Node& node, Id layer) const {
  const Call* call = node.kind == Node::Kind::kAlias ? nullptr : &graph_.call_of(node);
  const bool moves =
      !node.collectives.empty() || (call != nullptr && call->name.ends_with("redistribute"));
  out.token(moves ? GraphToken::kCollective : GraphToken::kOperator,
            graph_wording::operator_name(graph_, node));
  out.plain("(");
  if (call != nullptr && call->collective) {
    write_collective(out, node, *call->collective, layer);
  } else if (call == nullptr || call->kind == Call::Kind::kBoundary) {
    write_tensors(out, node.inputs, layer);
  } else {
    const char* separator = "";
    bool named = false;
    for (const Argument& argument : call->arguments) {
      if (is_boilerplate(argument)) {
        continue;
      }
      out.plain(std::exchange(separator, ", "));
      named = named || needs_name(argument, *call);
      out.plain(named && !argument.name.empty() ? argument.name + '=' : "");
      write_argument(out, argument, node, layer);
    }
  }
  out.plain(")");
}

std::vector<GraphLine> NodeText::lines_of(Id index, int indent) const {
  const Node& node = graph_.nodes[index];
  const Id module = trace_.contexts[node.place].module;
  const Id layer = module == kNone ? kNone : layers_[module];
  const bool stacked = node.outputs.size() > kMostResultsOnALine;
  std::vector<GraphLine> lines;
  LineWriter out(indent);
  const bool are_pieces =
      stacked && node.collectives.empty() && std::ranges::all_of(node.outputs, [&](Id output) {
        const graph::Tensor& first = graph_.tensors[node.outputs.front()];
        return graph_.tensors[output].type == first.type &&
               graph_.tensors[output].placed == first.placed;
      });
  if (are_pieces) {
    write_items(out, node.outputs.size(), kMostItemsListed,
                [&](std::size_t piece) { write_name(out, node.outputs[piece], layer); });
    write_type(out.plain(": "), node.outputs.front());
    out.plain(" = ");
  }
  for (const Id output : are_pieces ? std::span<const Id>() : std::span(node.outputs)) {
    write_name(out, output, layer);
    write_type(out.plain(": "), output);
    if (output == node.outputs.back()) {
      out.plain(" = ");
    } else if (stacked) {
      lines.push_back(std::move(out.plain(",").line));
      out = LineWriter(indent);
    } else {
      out.plain(", ");
    }
  }
  write_call(out, node, layer);
  for (const std::string& remark : graph_wording::remarks_on(graph_, node)) {
    out.remark(remark);
  }
  lines.push_back(std::move(out.line));
  const Id frame = trace_.contexts[node.context].frame;
  for (GraphLine& line : lines) {
    line.node = index;
    line.source = frame == kNone ? kNone : trace_.frames[frame].range;
  }
  return lines;
}

std::string NodeText::type_text(Id tensor) const {
  LineWriter out;
  write_type(out, tensor);
  return out.line.text;
}

std::string NodeText::call_text(const Node& node) const {
  LineWriter out;
  write_call(out, node, kNone);
  return out.line.text;
}

}  // namespace shardlens
