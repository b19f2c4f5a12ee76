#include "server/features/module_tree.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include <fmt/format.h>

#include "server/trace/notation.h"

namespace shardlens {
namespace {

using Entries = std::vector<ModuleTree::Entry>;

void find_state(const Trace& trace, Entries& entries) {
  const auto axes = [&](Id role) {
    return trace.type_of(trace.roles[role].value).placements.size();
  };
  std::set<std::pair<Id, std::string>> flattened;
  for (FlatParameter& parameter : flat_parameters(trace)) {
    if (flattened.emplace(parameter.module, parameter.name).second) {
      entries[parameter.module].flat.push_back(std::move(parameter));
    }
  }
  const auto is_flattened = [&](const Role& role) {
    return !flattened.empty() &&
           (own_name(role) == "_flat_param" || flattened.contains({role.module, own_name(role)}));
  };
  std::map<std::pair<Id, std::string>, std::size_t> places;
  for (Id id = 0; std::cmp_less(id, trace.roles.size()); ++id) {
    const Role& role = trace.roles[id];
    const bool is_state = role.kind == Role::Kind::kParameter || role.kind == Role::Kind::kBuffer;
    if (!is_state || role.module == kNone || is_flattened(role)) continue;
    std::vector<Id>& state = entries[role.module].state;
    const auto [place, is_new] = places.try_emplace({role.module, own_name(role)}, state.size());
    if (is_new) {
      state.push_back(id);
    } else if (axes(id) >= axes(state[place->second])) {
      state[place->second] = id;
    }
  }
}

void find_ranges(const Trace& trace, Entries& entries) {
  for (std::size_t module = 0; module < entries.size(); ++module) {
    entries[module].range = trace.modules[module].forward;
  }
  for (const Sighting& sighting : trace.sightings) {
    if (sighting.subject == Sighting::Subject::kModule && entries[sighting.id].range == kNone) {
      entries[sighting.id].range = sighting.range;
    }
  }
}

/// The modules below `roots`, each after its parent.
std::vector<Id> top_down(const std::vector<Id>& roots, const Entries& entries) {
  std::vector<Id> order = roots;
  for (std::size_t next = 0; next < order.size(); ++next) {
    const std::vector<Id>& children = entries[order[next]].children;
    order.insert(order.end(), children.begin(), children.end());
  }
  return order;
}

std::string describe_contents(const Trace& trace, const Entries& entries, Id module) {
  std::string text = trace.modules[module].class_name;
  for (const Id id : entries[module].state) {
    const TensorType& type = trace.type_of(trace.roles[id].value);
    text += fmt::format("\n{} {} {}", own_name(trace.roles[id]), spell_shape(type),
                        spell_placements_on_axes(trace, type));
  }
  for (const FlatParameter& flat : entries[module].flat) {
    text +=
        fmt::format("\n{} {} {} {}", flat.name, spell_shape(flat.type), flat.offset, flat.shard);
  }
  for (const Id child : entries[module].children) {
    text += fmt::format("\n{} {}", entries[child].name, entries[child].likeness);
  }
  return text;
}

void count_flat_parameters(const Trace& trace, Entries& entries) {
  std::set<std::tuple<Id, int, std::int64_t>> counted;
  for (Id owner = 0; std::cmp_less(owner, entries.size()); ++owner) {
    for (const FlatParameter& flat : entries[owner].flat) {
      const std::int64_t local_bytes = flat.local_bytes(trace);
      for (Id module = owner;
           module != kNone && counted.emplace(module, flat.unit, flat.offset).second;
           module = trace.modules[module].parent) {
        entries[module].local_bytes += local_bytes;
        entries[module].global_bytes += flat.type.bytes();
      }
    }
  }
}

/// "2" before "10"; other names keep the order in which they were met.
void sort_numbered(std::vector<Id>& children, const Entries& entries) {
  const bool numbered = std::ranges::all_of(children, [&](Id child) {
    return entries[child].name.find_first_not_of("0123456789") == std::string::npos;
  });
  if (!numbered) return;
  std::ranges::sort(children, {}, [&](Id child) {
    return std::pair<std::size_t, std::string_view>(entries[child].name.size(),
                                                    entries[child].name);
  });
}

}  // namespace

ModuleTree::ModuleTree(const Trace& trace) : entries_(trace.modules.size()) {
  for (Id id = 0; std::cmp_less(id, trace.modules.size()); ++id) {
    const Module& module = trace.modules[id];
    if (module.parent == kNone) {
      roots_.push_back(id);
      continue;
    }
    const std::string prefix = trace.modules[module.parent].path + ".";
    entries_[id].name = module.path.substr(module.path.starts_with(prefix) ? prefix.size() : 0);
    entries_[module.parent].children.push_back(id);
  }
  find_state(trace, entries_);
  find_ranges(trace, entries_);
  count_flat_parameters(trace, entries_);

  const std::vector<Id> order = top_down(roots_, entries_);
  std::map<std::string, int> likenesses;
  std::vector<std::vector<Id>> values_below(entries_.size());
  for (auto module = order.rbegin(); module != order.rend(); ++module) {
    Entry& entry = entries_[*module];
    sort_numbered(entry.children, entries_);
    entry.likeness =
        likenesses.try_emplace(describe_contents(trace, entries_, *module), likenesses.size())
            .first->second;

    std::vector<Id>& values = values_below[*module];
    for (const Id role : entry.state) values.push_back(trace.roles[role].value);
    for (const Id child : entry.children) {
      values.insert(values.end(), values_below[child].begin(), values_below[child].end());
    }
    std::ranges::sort(values);
    values.erase(std::unique(values.begin(), values.end()), values.end());
    for (const Id value : values) {
      entry.local_bytes += local_type_of(trace, value).bytes();
      entry.global_bytes += trace.type_of(value).bytes();
    }
  }
  // Modules that are each other's ancestors belong to no tree.
  for (Entry& entry : entries_) {
    if (entry.likeness < 0) entry.children.clear();
  }
}

std::string own_name(const Role& role) { return role.name.substr(role.name.rfind('.') + 1); }

const TensorType& local_type_of(const Trace& trace, Id value) {
  const Id local = trace.values[value].local;
  return trace.type_of(local == kNone ? value : local);
}

}  // namespace shardlens
