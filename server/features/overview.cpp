#include "server/features/overview.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "server/trace/notation.h"

namespace shardlens {
namespace {

std::optional<std::int64_t> as_number(std::string_view name) {
  int number = 0;
  const auto [end, error] = std::from_chars(name.begin(), name.end(), number);
  return error == std::errc() && end == name.end() ? std::optional(number) : std::nullopt;
}

bool continues_run(const ModuleTree::Entry& previous, const ModuleTree::Entry& next) {
  const auto number = as_number(previous.name);
  return number && as_number(next.name) == *number + 1 && previous.likeness == next.likeness;
}

ParameterFacts describe_parameter(const Trace& trace, const Role& role) {
  const TensorType& type = trace.type_of(role.value);
  return {.name = own_name(role),
          .buffer = role.kind == Role::Kind::kBuffer,
          .type = type,
          .mesh = type.is_dtensor() ? trace.meshes[type.mesh] : Mesh{},
          .placements = spell_placements_on_axes(trace, type),
          .local_bytes = local_type_of(trace, role.value).bytes()};
}

bool is_mere_wrapper(const ModuleTree& tree, Id module) {
  const ModuleTree::Entry& entry = tree[module];
  return entry.state.empty() && entry.flat.empty() && entry.children.size() == 1 &&
         tree[entry.children[0]].name.empty();
}

bool has_all_axes_of(const Mesh& whole, const Mesh& part) {
  for (std::size_t axis = 0; axis < part.names.size(); ++axis) {
    const auto same = std::ranges::find(whole.names, part.names[axis]);
    if (same == whole.names.end() || whole.shape[same - whole.names.begin()] != part.shape[axis]) {
      return false;
    }
  }
  return true;
}

std::vector<Mesh> distinct_meshes(std::vector<Mesh> meshes) {
  std::ranges::stable_sort(meshes, std::greater(),
                           [](const Mesh& mesh) { return mesh.shape.size(); });
  std::vector<Mesh> kept;
  for (const Mesh& mesh : meshes) {
    const auto holds_it = [&](const Mesh& other) { return has_all_axes_of(other, mesh); };
    if (std::ranges::none_of(kept, holds_it)) kept.push_back(mesh);
  }
  return kept;
}

}  // namespace

Overview overview_of(const ExpressionIndex& index) {
  Overview overview{.meshes = distinct_meshes(index.trace().meshes)};
  for (Id root : index.modules().roots()) {
    // `torch.compile` and its like wrap a model in a module that adds nothing to its paths.
    while (is_mere_wrapper(index.modules(), root)) root = index.modules()[root].children.front();
    // Leaves out losses and activations that the script keeps beside its model.
    const ModuleTree::Entry& entry = index.modules()[root];
    if (!entry.state.empty() || !entry.flat.empty() || !entry.children.empty()) {
      overview.modules.push_back(describe_module(index, root));
    }
  }
  return overview;
}

ModuleNode describe_module(const ExpressionIndex& index, Id module) {
  const Trace& trace = index.trace();
  const ModuleTree& tree = index.modules();
  const ModuleTree::Entry& entry = tree[module];
  ModuleNode node{.name = entry.name.empty() ? trace.modules[module].class_name : entry.name,
                  .path = trace.modules[module].path,
                  .class_name = trace.modules[module].class_name,
                  .location = trace.location_of_range(entry.range),
                  .local_bytes = entry.local_bytes,
                  .global_bytes = entry.global_bytes};
  for (const FlatParameter& flat : entry.flat) {
    node.parameters.push_back(
        {.name = flat.name,
         .type = flat.type,
         .placements = "flat shards on " + spell_group(trace.groups[flat.group]),
         .local_bytes = flat.local_bytes(trace),
         .flat = flat});
  }
  for (const Id role : entry.state) {
    node.parameters.push_back(describe_parameter(trace, trace.roles[role]));
  }
  const std::vector<Id>& children = entry.children;
  for (std::size_t first = 0, last = 0; first < children.size(); first = ++last) {
    while (last + 1 < children.size() &&
           continues_run(tree[children[last]], tree[children[last + 1]])) {
      ++last;
    }
    ModuleNode& child = node.children.emplace_back(describe_module(index, children[first]));
    child.repeats = static_cast<int>(last - first) + 1;
    if (last > first) child.name += " to " + tree[children[last]].name;
  }
  return node;
}

}  // namespace shardlens
