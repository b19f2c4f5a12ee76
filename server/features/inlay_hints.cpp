#include "server/features/inlay_hints.h"

#include <algorithm>
#include <optional>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/trace/notation.h"

namespace shardlens {
namespace {

/// One more than a label shows, so that it can tell that there are more.
constexpr std::size_t kMostTypes = 4;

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
  std::vector<InlayHint> hints;
  for (const syntax::Binding& binding : file->bindings) {
    const auto found = file->expressions.find(binding.range);
    if (found == file->expressions.end()) continue;
    InlayHint hint{{binding.range.begin, binding.annotation_end},
                   types_held(index.trace(), found->second)};
    if (!hint.types.empty()) hints.push_back(std::move(hint));
  }
  return hints;
}

std::string render_label(const InlayHint& hint, bool stale) {
  return spell_alternatives(hint.types) + (stale ? "?" : "");
}

}  // namespace shardlens
