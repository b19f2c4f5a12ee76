#include "server/features/inlay_hints.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/trace/notation.h"

namespace shardlens {
namespace {

/// One more than a label shows, so that it can tell that there are more.
constexpr std::size_t kMostTypes = 4;
constexpr std::size_t kMostNamedCollectives = 2;

std::string spell_short(const TensorType& type) {
  return type.is_dtensor() ? spell_shape(type) + " " + spell_placements(type) : spell_shape(type);
}

std::vector<TensorType> types_held(const Trace& trace, const ExpressionRecord& record) {
  std::vector<TensorType> types;
  for (const HeldInstances& held : record.held) {
    if (held.subject != Sighting::Subject::kValue || !held.label.empty()) continue;
    const TensorType& type = trace.type_of(held.id);
    const auto is_same = [&](const TensorType& other) {
      return other.dtype == type.dtype && other.shape == type.shape &&
             other.placements == type.placements;
    };
    if (std::ranges::none_of(types, is_same)) types.push_back(type);
    if (types.size() == kMostTypes) break;
  }
  return types;
}

std::string origin_of(const Trace& trace, const ExpressionRecord& record) {
  std::set<std::string> origins;
  for (const HeldInstances& held : record.held) {
    if (held.subject != Sighting::Subject::kValue || !held.label.empty()) continue;
    if (held.source.dtensor == kNone || trace.type_of(held.id).is_dtensor()) return "";
    const TensorType& source = trace.type_of(held.source.dtensor);
    if (is_replicated(source)) return "";
    origins.insert(held.source.is_shard ? "local of " + spell_placements(source) : "local");
  }
  return origins.size() == 1 ? *origins.begin() : "local";
}

std::vector<std::string> own_collectives(const Trace& trace, const ExpressionRecord& record) {
  std::vector<std::string> backward;
  std::vector<std::string> others;
  for (const CausedCollectives& caused : record.collectives) {
    const Op& op = trace.ops[caused.first_op];
    const Collective& collective = *trace.calls[op.call].collective;
    const Phase phase = trace.contexts[op.context].phase;
    if (!caused.direct || phase == Phase::kSetup || collective.group == kNone) continue;
    std::vector<std::string>& list = phase == Phase::kBackward ? backward : others;
    std::string text =
        fmt::format("{}{} on {}", phase == Phase::kBackward ? "backward " : "",
                    spell(collective.kind), spell_group(trace.groups[collective.group]));
    if (std::ranges::find(list, text) == list.end()) list.push_back(std::move(text));
  }
  return others.empty() ? backward : others;
}

/// But for plain names, which have their hints where they are bound.
std::vector<TextRange> returned_expressions(const syntax::Document& document) {
  std::vector<TextRange> found;
  document.root().walk([&](const syntax::Node& node, int /*depth*/) {
    if (node.kind() != "return_statement") return true;
    for (const syntax::Node& child : node.named_children()) {
      const syntax::Node value = syntax::without_parentheses(child);
      if (value.kind() != "identifier") found.push_back(value.range());
    }
    return false;
  });
  return found;
}

/// "f32[8, 64|32]" for types that differ in the size of one dimension only.
std::optional<TensorType> merged(const std::vector<TensorType>& types) {
  TensorType first = types[0];
  const auto differs = std::ranges::mismatch(first.shape, types[1].shape).in1;
  if (differs == first.shape.end()) return std::nullopt;
  const std::size_t dimension = differs - first.shape.begin();
  std::vector<std::string> sizes;
  for (TensorType type : types) {
    if (type.shape.size() != first.shape.size()) return std::nullopt;
    sizes.push_back(std::to_string(std::exchange(type.shape[dimension], *differs)));
    if (spell_short(type) != spell_short(first)) return std::nullopt;
  }
  if (sizes.size() == kMostTypes) sizes.back() = "...";
  first.symbols.resize(first.shape.size());
  first.symbols[dimension] = fmt::format("{}", fmt::join(sizes, "|"));
  return first;
}

std::string spell_alternatives(const std::vector<TensorType>& types) {
  if (types.size() == 1) return spell_short(types[0]);
  if (const auto type = merged(types)) return spell_short(*type);
  return spell_short(types[0]) + " | " + (types.size() == 2 ? spell_short(types[1]) : "...");
}

}  // namespace

std::vector<InlayHint> inlay_hints(const ExpressionIndex& index, std::string_view path) {
  const ExpressionIndex::File* file = index.file(path);
  if (file == nullptr) return {};
  const Trace& trace = index.trace();
  std::map<Point, InlayHint> by_end;
  const auto add_types = [&](const TextRange& range, Point end) {
    const auto found = file->expressions.find(range);
    if (found == file->expressions.end()) return;
    std::vector<TensorType> types = types_held(trace, found->second);
    if (types.empty()) return;
    by_end[end] = {{range.begin, end}, std::move(types), origin_of(trace, found->second)};
  };
  for (const syntax::Binding& binding : *file->bindings) {
    add_types(binding.range, binding.annotation_end);
  }
  for (const TextRange& range : returned_expressions(file->document)) add_types(range, range.end);

  for (const auto& [range, record] : file->expressions) {
    for (std::string& collective : own_collectives(trace, record)) {
      // What leaves a `with` block or advances a loop has the range of the whole block.
      if (file->document.root().covering(range).kind().ends_with("statement")) break;
      InlayHint& hint = by_end.try_emplace(range.end, InlayHint{range}).first->second;
      if (std::ranges::count(hint.collectives, collective) > 0) continue;
      hint.collectives.push_back(std::move(collective));
    }
  }
  std::vector<InlayHint> hints;
  for (auto& [end, hint] : by_end) hints.push_back(std::move(hint));
  return hints;
}

std::string render_label(const InlayHint& hint, bool stale) {
  std::vector<std::string> parts;
  if (!hint.types.empty()) {
    parts.push_back(spell_alternatives(hint.types) +
                    (hint.origin.empty() ? "" : " " + hint.origin));
  }
  if (std::vector<std::string> named = hint.collectives; !named.empty()) {
    if (named.size() > kMostNamedCollectives) {
      named.resize(kMostNamedCollectives);
      named.emplace_back("...");
    }
    parts.push_back(fmt::format("{}", fmt::join(named, ", ")));
  }
  return fmt::format("{}{}", fmt::join(parts, " · "), stale ? "?" : "");
}

}  // namespace shardlens
