#include <algorithm>
#include <cctype>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/features/hover.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

constexpr std::size_t kMostTensorsInFull = 3;
constexpr std::size_t kMostCollectives = 12;
constexpr std::size_t kMostParameters = 12;

using Row = std::vector<std::string>;
using Lines = std::vector<std::string>;

std::string_view caveat_of(const HoverStyle& style) {
  switch (style.caveat) {
    case Caveat::kStale:
      return "stale: the code has changed since it ran";
    case Caveat::kOfOneLayer:
      return "of one layer so far";
    case Caveat::kProvisional:
      return "provisional: a full run follows";
    case Caveat::kNone:
      break;
  }
  return {};
}

/// Appends the rows with their columns aligned. The last cell of a row may be of any width.
void add_table(const std::vector<Row>& rows, Lines& lines, Row::size_type first_width = 0) {
  std::vector<std::size_t> widths = {first_width};
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i + 1 < row.size(); ++i) {
      if (row[i].empty()) continue;
      widths[i] = std::max(widths[i], row[i].size() + (i == 0 && first_width > 0 ? 1 : 2));
    }
  }
  for (const Row& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) line += fmt::format("{:<{}}", row[i], widths[i]);
    lines.push_back(line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

std::string spell_axis(const Mesh& mesh, std::size_t axis) {
  return fmt::format("{} ({})", mesh.names[axis], mesh.shape[axis]);
}

std::string spell_local(const TensorFacts& tensor, int rank) {
  const std::string local =
      fmt::format("{}, {}", spell_shape(tensor.local), spell_bytes(tensor.local.bytes()));
  if (tensor.smallest_bytes != tensor.largest_bytes) {
    return fmt::format("{} on rank {}; uneven: {} to {}", local, rank,
                       spell_bytes(tensor.smallest_bytes), spell_bytes(tensor.largest_bytes));
  }
  return tensor.local.bytes() == tensor.largest_bytes ? local + " on each rank"
                                                      : fmt::format("{} on rank {}", local, rank);
}

std::vector<Row> dtensor_rows(const TensorFacts& tensor, int rank) {
  std::vector<Row> rows;
  for (std::size_t axis = 0; axis < tensor.type.placements.size(); ++axis) {
    rows.push_back({spell_axis(tensor.mesh, axis), spell_long(tensor.type.placements[axis])});
  }
  if (rows.size() == 1) {
    rows[0][1] = fmt::format("{:<12} local {}", rows[0][1], spell_local(tensor, rank));
  } else {
    rows.push_back({"local", spell_local(tensor, rank)});
  }
  return rows;
}

std::string spell_variation(const Variation& variation) {
  if (variation.dim != variance::kNoDim) return fmt::format("sharded along dim {}", variation.dim);
  if (variation.kind == variance::State::Kind::kPending) return "a pending sum";
  return variation.kind == variance::State::Kind::kSame ? "the same" : "varying";
}

std::vector<Row> plain_rows(const TensorFacts& tensor, const Hover& hover) {
  std::vector<Row> rows = {
      {"plain", fmt::format("{} on rank {}", spell_bytes(tensor.type.bytes()), hover.rank)}};
  if (const auto& source = tensor.source) {
    rows.push_back(
        {"origin",
         fmt::format("{}the local part of {} on {}", source->is_shard ? "" : "computed from ",
                     spell_type(source->type), fmt::join(source->mesh.names, ", "))});
    if (!source->unwrapped.empty()) rows.back()[1] += ", " + source->unwrapped;
  }
  if (!tensor.spmd_type.empty()) {
    rows.push_back({"spmd", tensor.spmd_type});
  } else if (!tensor.variations.empty()) {
    Row axes;
    for (const auto& [axis, variation] : tensor.variations) {
      axes.push_back(fmt::format("{} on {}", spell_variation(variation), axis));
    }
    rows.push_back({"inferred", fmt::format("{}", fmt::join(axes, "; "))});
  }
  return rows;
}

void add_tensor(const TensorFacts& tensor, const Hover& hover, Lines& lines) {
  lines.push_back(fmt::format("{}{}: {}", hover.expression, tensor.label, spell_type(tensor.type)));
  std::vector<Row> rows =
      tensor.type.is_dtensor() ? dtensor_rows(tensor, hover.rank) : plain_rows(tensor, hover);
  if (const auto& gradient = tensor.gradient) {
    const bool alike = spell_shape(*gradient) == spell_shape(tensor.type) &&
                       gradient->placements.size() == tensor.type.placements.size();
    if (!alike || gradient->is_dtensor()) {
      rows.push_back({"gradient", alike ? spell_placements(*gradient) : spell_type(*gradient)});
    }
  }
  add_table(rows, lines, std::string_view("gradient ").size());
  if (!tensor.where.empty()) lines.push_back(tensor.where);
}

/// A row for each tensor. Its gradient is named only where it lies differently.
void add_tensors_in_short(const Hover& hover, Lines& lines) {
  std::vector<Row> rows;
  for (const TensorFacts& tensor : hover.tensors) {
    Row row = {tensor.label, spell_type(tensor.type), "", "", tensor.where};
    if (tensor.type.is_dtensor()) {
      row[1] += fmt::format(" on {}", fmt::join(tensor.mesh.names, ", "));
      row[2] = "local " + spell_shape(tensor.local);
    }
    if (tensor.gradient && tensor.gradient->placements != tensor.type.placements) {
      row[3] = "gradient " + spell_placements(*tensor.gradient);
    }
    rows.push_back(std::move(row));
  }
  lines.push_back(hover.expression + ":");
  add_table(rows, lines);
}

void add_mesh(const Mesh& mesh, const Hover& hover, Lines& lines) {
  lines.push_back(
      fmt::format("{}: DeviceMesh{} on {}", hover.expression, spell_mesh(mesh), mesh.device));
  if (mesh.coordinate.empty()) {
    lines.push_back(fmt::format("rank {} is not in it", hover.rank));
    return;
  }
  std::vector<Row> rows;
  for (std::size_t axis = 0; axis < mesh.coordinate.size(); ++axis) {
    rows.push_back({spell_axis(mesh, axis),
                    fmt::format("rank {} is at {}", hover.rank, mesh.coordinate[axis])});
  }
  add_table(rows, lines);
}

void add_collectives(std::vector<CollectiveFacts> collectives, Lines& lines) {
  const std::size_t all = collectives.size();
  if (all > kMostCollectives) {
    std::ranges::stable_sort(collectives, std::greater(),
                             [](const CollectiveFacts& one) { return one.bytes * one.count; });
    collectives.resize(kMostCollectives);
    std::ranges::stable_sort(collectives, {}, &CollectiveFacts::phase);
  }
  std::vector<Row> rows;
  for (const CollectiveFacts& collective : collectives) {
    Row details = {spell_bytes(collective.bytes)};
    if (collective.count > 1) details.push_back(fmt::format("{} times", collective.count));
    if (collective.implicit) details.emplace_back("implicit");
    if (collective.recompute) details.emplace_back("recomputed");
    if (!collective.agent.empty()) details.push_back("by " + collective.agent);
    rows.push_back({std::string(spell(collective.phase)),
                    fmt::format("{} on {}", spell(collective.kind), collective.axis),
                    fmt::format("{}", fmt::join(details, ", "))});
  }
  add_table(rows, lines, std::string_view("gradient ").size());
  if (all > rows.size()) lines.push_back(fmt::format("and {} smaller ones", all - rows.size()));
}

void add_module(const ModuleFacts& module, const Hover& hover, Lines& lines) {
  lines.push_back(
      fmt::format("{}{}: {}", hover.module_expression, module.label, module.class_name));
  if (!module.parameters.empty()) {
    lines.back() += fmt::format(", {} on rank {}", spell_bytes(module.local_bytes), hover.rank);
  }
  std::vector<Row> rows;
  for (const ParameterFacts& parameter : module.parameters) {
    if (rows.size() == kMostParameters) break;
    rows.push_back({parameter.name, spell_shape(parameter.type),
                    parameter.type.is_dtensor() ? parameter.placements : "plain"});
  }
  add_table(rows, lines);
  if (module.parameters.size() > rows.size()) {
    lines.push_back(fmt::format("and {} more", module.parameters.size() - rows.size()));
  }
  // The result of a call already says where it ran.
  if (!module.where.empty() && (hover.modules.size() > 1 || hover.tensors.empty())) {
    lines.push_back("at " + module.where);
  }
}

std::string without_control_characters(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char character) { return std::iscntrl(character) != 0; }, ' ');
  return text;
}

std::string render_body(const Hover& hover) {
  Lines lines;
  const auto start_paragraph = [&] {
    if (!lines.empty()) lines.emplace_back();
  };
  if (hover.tensors.size() > kMostTensorsInFull) {
    add_tensors_in_short(hover, lines);
  } else {
    for (const TensorFacts& tensor : hover.tensors) {
      start_paragraph();
      add_tensor(tensor, hover, lines);
    }
  }
  for (const Mesh& mesh : hover.meshes) {
    start_paragraph();
    add_mesh(mesh, hover, lines);
  }
  if (!hover.collectives.empty()) {
    if (lines.empty()) {
      lines.push_back(hover.expression);
    } else if (hover.tensors.size() != 1) {
      start_paragraph();
    }
    add_collectives(hover.collectives, lines);
  }
  for (const ModuleFacts& module : hover.modules) {
    start_paragraph();
    add_module(module, hover, lines);
  }
  if (!hover.estimate.empty()) {
    start_paragraph();
    lines.push_back(hover.estimate);
  }
  for (std::string& line : lines) line = without_control_characters(std::move(line));
  return fmt::format("{}", fmt::join(lines, "\n"));
}

Lines footer_of(const Hover& hover) {
  Lines parts;
  if (hover.omitted > 0) parts.push_back(fmt::format("and {} more", hover.omitted));
  if (!hover.where.empty()) parts.push_back(without_control_characters(hover.where));
  return parts;
}

/// Leaves "blocks.0.feed_forward" as it is, since some clients show backslashes.
std::string escape_markdown(std::string_view text) {
  const auto is_alphanumeric = [&](std::size_t i) {
    return i < text.size() && std::isalnum(static_cast<unsigned char>(text[i])) != 0;
  };
  std::string escaped;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool harmless = text[i] == ',' || (text[i] == '.' && !escaped.ends_with("www")) ||
                          (text[i] == '_' && is_alphanumeric(i - 1) && is_alphanumeric(i + 1));
    if (std::ispunct(static_cast<unsigned char>(text[i])) != 0 && !harmless) escaped += '\\';
    escaped += text[i];
  }
  return escaped;
}

}  // namespace

std::string render_markdown(const Hover& hover, const HoverStyle& style) {
  const std::string body = render_body(hover);
  std::string fence = "```";
  while (body.find(fence) != std::string::npos) fence += '`';
  Lines footer = footer_of(hover);
  for (std::string& part : footer) part = escape_markdown(part);
  for (const HoverLink& link : style.links) {
    footer.push_back(fmt::format("[{}]({})", escape_markdown(link.title), link.url));
  }
  const std::string_view caveat = caveat_of(style);
  return fmt::format("{0}{1}shardlens\n{2}\n{1}{3}{4}",
                     caveat.empty() ? "" : fmt::format("*{}*\n\n", caveat), fence, body,
                     footer.empty() ? "" : "\n", fmt::join(footer, " · "));
}

std::string render_plain_text(const Hover& hover, const HoverStyle& style) {
  const Lines footer = footer_of(hover);
  const std::string_view caveat = caveat_of(style);
  return fmt::format("{}{}{}{}", caveat.empty() ? "" : fmt::format("{}\n", caveat),
                     render_body(hover), footer.empty() ? "" : "\n", fmt::join(footer, " · "));
}

}  // namespace shardlens
