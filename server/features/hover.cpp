#include "server/features/hover.h"

#include <algorithm>
#include <cctype>
#include <utility>

#include <fmt/format.h>

#include "server/features/shard_layout.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

constexpr std::size_t kMostTensors = 12;
constexpr std::size_t kMostModules = 3;
constexpr std::size_t kLongestExpression = 44;

using Subject = Sighting::Subject;

std::string on_one_line(std::string_view text) {
  std::string line;
  bool after_space = false;
  for (const char character : text) {
    const bool is_space = std::isspace(static_cast<unsigned char>(character)) != 0;
    const bool at_bracket = line.ends_with('(') || character == ')' || character == '.';
    if (!is_space && after_space && !at_bracket) line += ' ';
    if (!is_space) line += character;
    after_space = is_space;
  }
  return line;
}

/// The text with "(...)" for the arguments of calls that stand in `kept` or more other calls' ones.
std::string without_arguments(const syntax::Node& expression, int kept) {
  std::string text;
  const char* copied = expression.text().data();
  std::vector<TextRange> enclosing;
  expression.walk([&](const syntax::Node& node, int /*depth*/) {
    if (node.kind() != "argument_list" || node.text() == "()") return true;
    std::erase_if(enclosing, [&](const TextRange& list) { return !list.contains(node.range()); });
    if (std::cmp_less(enclosing.size(), kept)) {
      enclosing.push_back(node.range());
      return true;
    }
    text.append(copied, node.text().data()).append("(...)");
    copied = node.text().data() + node.text().size();
    return false;
  });
  return on_one_line(text.append(copied, expression.text().data() + expression.text().size()));
}

/// A long expression loses its arguments, the inner ones first; then its receiver, or its end.
std::string shorten(const syntax::Node& expression) {
  std::string text = on_one_line(expression.text());
  for (int kept = 1; kept >= 0 && text.size() > kLongestExpression; --kept) {
    text = without_arguments(expression, kept);
  }
  if (text.size() <= kLongestExpression) return text;
  if (const syntax::Node method = expression.field("function").field("attribute")) {
    return fmt::format("(...).{}(...)", method.text());
  }
  const std::size_t cut = text.rfind(' ', kLongestExpression);
  return cut == std::string::npos ? text : text.substr(0, cut + 1) + "...";
}

void add_variations(const Variations& variations, const HeldInstances& held, TensorFacts& facts) {
  if (held.sightings.empty()) return;
  for (const Variations::OnAxis& axis : variations.axes) {
    const Variation first = axis.by_sighting[held.sightings[0]];
    const auto is_alike = [&](Id sighting) { return axis.by_sighting[sighting] == first; };
    if (first != Variation{} && std::ranges::all_of(held.sightings, is_alike)) {
      facts.variations.emplace_back(axis.name, first);
    }
  }
}

TensorFacts describe_tensor(const Trace& trace, const HeldInstances& held, const Location& here,
                            const LineSpeller& spell_line) {
  TensorFacts facts{.label = held.label,
                    .type = trace.type_of(held.id),
                    .local = local_type_of(trace, held.id),
                    .spmd_type = held.spmd_type,
                    .count = held.count};
  facts.smallest_bytes = facts.largest_bytes = facts.local.bytes();
  if (facts.type.is_dtensor()) {
    facts.mesh = trace.meshes[facts.type.mesh];
    const ShardSizes sizes = shard_bytes(facts.type, facts.mesh);
    facts.smallest_bytes = sizes.smallest;
    facts.largest_bytes = sizes.largest;
  }
  if (held.gradient != kNone) facts.gradient = trace.type_of(held.gradient);
  if (held.source.dtensor != kNone && !facts.type.is_dtensor()) {
    const TensorType& type = trace.type_of(held.source.dtensor);
    facts.source = {type, trace.meshes[type.mesh], held.source.is_shard};
    const Location from = trace.location_of_range(held.sources_differ ? kNone : held.source.range);
    const bool is_here = from.file == here.file && from.range.begin.line == here.range.begin.line;
    if (!from.file.empty() && !is_here) facts.source->unwrapped = spell_line(from);
  }
  return facts;
}

std::vector<const HeldInstances*> held_of(const ExpressionRecord& record, Subject subject,
                                          std::size_t most, Hover& hover) {
  std::vector<const HeldInstances*> found;
  for (const HeldInstances& held : record.held) {
    if (held.subject != subject) continue;
    if (found.size() < most) {
      found.push_back(&held);
    } else {
      ++hover.omitted;
    }
  }
  return found;
}

void add_tensors(const Trace& trace, const ExpressionRecord& record, const Location& here,
                 const LineSpeller& spell_line, const Variations& variations, Hover& hover) {
  auto pending = held_of(record, Subject::kValue, kMostTensors, hover);
  while (!pending.empty()) {
    // The items of a container are no alternatives to each other.
    const auto others = std::stable_partition(
        pending.begin(), pending.end(),
        [first = pending[0]](const HeldInstances* held) { return held->label == first->label; });
    const std::vector<const HeldInstances*> alternatives(pending.begin(), others);
    pending.erase(pending.begin(), others);

    const RunLabels labels = label_runs(trace, spell_line, alternatives);
    const bool is_first = hover.tensors.empty();
    for (std::size_t i = 0; i < alternatives.size(); ++i) {
      hover.tensors.push_back(describe_tensor(trace, *alternatives[i], here, spell_line));
      hover.tensors.back().where = labels.each[i];
      if (variations.trace.lock().get() == &trace) {
        add_variations(variations, *alternatives[i], hover.tensors.back());
      }
    }
    const int count = alternatives[0]->count;
    if (alternatives.size() > 1 || hover.omitted > 0) {
      hover.where = labels.common.empty() ? "" : "in " + labels.common;
    } else if (is_first && count > 1) {
      const std::string runs = count == 2 ? "both runs" : fmt::format("all {} runs", count);
      hover.where = "same in " + (labels.common.empty() ? runs : labels.common);
    }
  }
}

void add_parameters(const ModuleNode& node, const std::string& prefix,
                    std::vector<ParameterFacts>& parameters) {
  for (const ParameterFacts& parameter : node.parameters) {
    parameters.push_back(parameter);
    parameters.back().name = prefix + parameter.name;
  }
  for (const ModuleNode& child : node.children) {
    std::string name = child.name;
    if (child.repeats > 1) name = "{" + name.replace(name.find(" to "), 4, "..") + "}";
    add_parameters(child, prefix + name + ".", parameters);
  }
}

void add_modules(const ExpressionIndex& index, const ExpressionRecord& record, Hover& hover) {
  for (const HeldInstances* held : held_of(record, Subject::kModule, kMostModules, hover)) {
    const ModuleNode node = describe_module(index, held->id);
    const bool is_lone_root = held->modules.size() == 1 && node.path.empty();
    ModuleFacts facts{.label = held->label,
                      .class_name = node.class_name,
                      .where = is_lone_root ? "" : spell_modules(index.trace(), held->modules),
                      .local_bytes = node.local_bytes};
    add_parameters(node, "", facts.parameters);
    hover.modules.push_back(std::move(facts));
  }
}

void add_collectives(const Trace& trace, const ExpressionRecord& record, Hover& hover) {
  for (const CausedCollectives& caused : record.collectives) {
    const Op& op = trace.ops[caused.first_op];
    const Collective& collective = *trace.calls[op.call].collective;
    const Context& context = trace.contexts[op.context];
    hover.collectives.push_back(
        {.phase = context.phase,
         .kind = collective.kind,
         .axis = collective.group == kNone ? "" : spell_group(trace.groups[collective.group]),
         .bytes = collective.bytes,
         .count = caused.count,
         .implicit = caused.implicit,
         .recompute = context.recompute,
         .agent = context.agent});
  }
  std::ranges::stable_sort(hover.collectives, {}, &CollectiveFacts::phase);
}

}  // namespace

std::optional<Hover> hover_at(const ExpressionIndex& index, std::string_view path, Point point,
                              const LineNow& line_now, const Variations& variations) {
  const ExpressionIndex::File* file = index.file(path);
  if (file == nullptr) return std::nullopt;
  const Trace& trace = index.trace();
  Hover hover{.rank = trace.rank};
  // A name says what it holds, and the call or the `+=` around it adds what that does.
  for (const syntax::Node& expression : syntax::expressions_at(file->document, point)) {
    const auto found = file->expressions.find(expression.range());
    if (found == file->expressions.end()) continue;
    const ExpressionRecord& record = found->second;
    if (hover.tensors.empty() && hover.meshes.empty()) {
      add_tensors(trace, record, {std::string(path), expression.range()}, {path, line_now},
                  variations, hover);
      for (const HeldInstances* held : held_of(record, Subject::kMesh, kMostModules, hover)) {
        hover.meshes.push_back(trace.meshes[held->id]);
      }
      if (!hover.tensors.empty() || !hover.meshes.empty() || !record.collectives.empty() ||
          hover.modules.empty()) {
        hover.range = expression.range();
        hover.expression = shorten(expression);
      }
    }
    if (hover.modules.empty()) {
      add_modules(index, record, hover);
      hover.module_expression = hover.modules.empty() ? "" : shorten(expression);
    }
    add_collectives(trace, record, hover);
    if (record.first_op != kNone) hover.op = record.first_op;
    const auto tensor = std::ranges::find(record.held, Subject::kValue, &HeldInstances::subject);
    if (hover.op == kNone && tensor != record.held.end()) {
      hover.op = trace.values[tensor->id].producer;
    }
  }
  if (hover.tensors.empty() && hover.meshes.empty() && hover.modules.empty() &&
      hover.collectives.empty()) {
    return std::nullopt;
  }
  return hover;
}

}  // namespace shardlens
