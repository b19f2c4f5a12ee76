#include "server/analysis/graph/outline.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <span>
#include <tuple>

#include "server/analysis/graph/layers.h"
#include "server/analysis/graph/signature.h"
#include "server/trace/notation.h"

namespace shardlens::graph {
namespace {

/// Deeper nesting, as by a recursive function that annotates, is listed flat.
constexpr std::size_t kDeepestNesting = 32;
constexpr Id kFewestFoldedNodes = 12;

using Chain = std::vector<Id>;

/// For each entry of a table with parents, itself and its ancestors, the outermost first.
template <typename Entry, typename Shown>
std::vector<Chain> chains_of(const std::vector<Entry>& table, const Shown& is_shown) {
  std::vector<Chain> chains(table.size());
  for (Id index = 0; index < std::ssize(table); ++index) {
    for (Id above = index; above != kNone; above = table[above].parent) {
      if (is_shown(table[above])) {
        chains[index].push_back(above);
      }
    }
    std::ranges::reverse(chains[index]);
    chains[index].resize(std::min(chains[index].size(), kDeepestNesting));
  }
  return chains;
}

/// Containers are left out. A wrapper, as for checkpointing, stands for the module whose path it
/// has.
std::vector<Chain> module_chains(const std::vector<Module>& modules) {
  std::vector<Id> wrapped(modules.size(), kNone);
  for (Id index = 0; index < std::ssize(modules); ++index) {
    const Id parent = modules[index].parent;
    if (parent != kNone && modules[parent].path == modules[index].path) {
      wrapped[parent] = index;
    }
  }
  std::vector<Chain> chains = chains_of(modules, [](const Module& module) {
    return module.class_name != "ModuleList" && module.class_name != "ModuleDict";
  });
  for (Chain& chain : chains) {
    for (Id& module : chain) {
      while (wrapped[module] != kNone) {
        module = wrapped[module];
      }
    }
    chain.erase(std::unique(chain.begin(), chain.end()), chain.end());
  }
  return chains;
}

class Outliner {
 public:
  explicit Outliner(const Graph& graph)
      : graph_(graph),
        trace_(*graph.trace),
        signatures_(graph),
        modules_(module_chains(trace_.modules)),
        regions_(chains_of(trace_.regions, [](const Region&) { return true; })) {}

  std::vector<Section> run() {
    std::vector<Section> phases;
    for (Id index = 0; index < std::ssize(graph_.nodes); ++index) {
      if (index == 0 ||
          graph_.phase_of(graph_.nodes[index]) != graph_.phase_of(graph_.nodes[index - 1])) {
        phases.push_back({.begin = index});
      }
      phases.back().end = index + 1;
    }
    std::map<Phase, int> counts;
    for (Section& phase : phases) {
      divide(phase, 0, 0);
      const int number = ++counts[graph_.phase_of(graph_.nodes[phase.begin])];
      phase.name += phases.size() > 2 ? " " + std::to_string(number) : "";
    }
    return phases;
  }

 private:
  [[nodiscard]] Id enclosing(Section::Kind kind, Id node, std::size_t depth) const {
    const Context& context = trace_.contexts[graph_.nodes[node].place];
    const bool module = kind == Section::Kind::kModule;
    const Id innermost = module ? context.module : context.region;
    if (innermost == kNone) {
      return kNone;
    }
    const Chain& chain = (module ? modules_ : regions_)[innermost];
    return depth < chain.size() ? chain[depth] : kNone;
  }

  /// The run of nodes from `begin` on that share their module or region at `depth`; may be empty.
  [[nodiscard]] Section run_from(Id begin, Id limit, Section::Kind kind, std::size_t depth) const {
    Section section{
        .kind = kind, .id = enclosing(kind, begin, depth), .begin = begin, .end = begin};
    while (section.id != kNone && section.end < limit &&
           enclosing(kind, section.end, depth) == section.id) {
      ++section.end;
    }
    return section;
  }

  /// A region can hold modules and a module regions: whichever lasts longer is the outer one.
  void divide(Section& parent, std::size_t module_depth, std::size_t region_depth) {
    for (Id index = parent.begin; index < parent.end;) {
      const Section module = run_from(index, parent.end, Section::Kind::kModule, module_depth);
      const Section region = run_from(index, parent.end, Section::Kind::kRegion, region_depth);
      if (module.id == kNone && region.id == kNone) {
        ++index;
        continue;
      }
      const bool is_module = module.end > region.end;
      parent.children.push_back(is_module ? module : region);
      divide(parent.children.back(), module_depth + (is_module ? 1 : 0),
             region_depth + (is_module ? 0 : 1));
      index = parent.children.back().end;
    }
    parent.name = name_of(parent);
    parent.is_machinery = std::ranges::all_of(
        std::span(graph_.nodes).subspan(parent.begin, parent.end - parent.begin),
        [&](const Node& node) { return graph_.is_machinery(node); });
    parent.kin = kin_of(parent);
  }

  [[nodiscard]] std::string name_of(const Section& section) const {
    std::string name;
    if (section.kind == Section::Kind::kPhase) {
      name = spell(graph_.phase_of(graph_.nodes[section.begin]));
    } else if (section.kind == Section::Kind::kRegion) {
      name = trace_.regions[section.id].name;
    } else {
      const Module& module = trace_.modules[section.id];
      name = module.path.empty() ? module.class_name : module.path;
    }
    return name.find_first_not_of(' ') == std::string::npos ? "unnamed" : name;
  }

  /// A few nodes are read sooner than a reference to them, unless they make a layer.
  [[nodiscard]] bool is_worth_folding(const Section& section) const {
    const Id size = section.end - section.begin;
    return size >= kFewestFoldedNodes || section.is_machinery ||
           (section.kind == Section::Kind::kModule && is_numbered(section.name) && size > 1) ||
           std::ranges::any_of(section.children,
                               [&](const Section& child) { return is_worth_folding(child); });
  }

  Id kin_of(const Section& section) {
    const Id fresh = next_kin_++;
    if (!is_worth_folding(section)) {
      return fresh;
    }
    const std::uint64_t signature = signatures_.of(section.begin, section.end);
    return kins_.try_emplace({section.kind, without_numbers(section.name), signature}, fresh)
        .first->second;
  }

  const Graph& graph_;
  const Trace& trace_;
  Signatures signatures_;
  std::vector<Chain> modules_;
  std::vector<Chain> regions_;
  std::map<std::tuple<Section::Kind, std::string, std::uint64_t>, Id> kins_;
  Id next_kin_ = 0;
};

int calls_of(const Node& node) {
  return node.kind == Node::Kind::kBucket ? 1 : static_cast<int>(node.collectives.size());
}

}  // namespace

std::vector<Section> outline(const Graph& graph) { return Outliner(graph).run(); }

Totals totals_of(const Graph& graph, Id begin, Id end) {
  Totals totals{.nodes = end - begin};
  for (Id index = begin; index < end; ++index) {
    totals.collectives += calls_of(graph.nodes[index]);
    totals.bytes += graph.bytes_of(graph.nodes[index]);
  }
  return totals;
}

std::vector<CollectiveTotal> total_collectives(const Graph& graph) {
  std::map<std::tuple<Phase, std::string, CollectiveKind>, CollectiveTotal> totals;
  for (const Node& node : graph.nodes) {
    for (const Id op : node.collectives) {
      const Collective& collective = graph.collective(op);
      const CollectiveTotal key{graph.phase_of(node),
                                spell_group(graph.trace->groups[collective.group]),
                                collective.kind};
      CollectiveTotal& total =
          totals.try_emplace({key.phase, key.axis, key.kind}, key).first->second;
      total.count += node.kind != Node::Kind::kBucket || op == node.collectives.front() ? 1 : 0;
      total.bytes += collective.bytes;
    }
  }
  std::vector<CollectiveTotal> rows;
  for (const auto& [key, total] : totals) {
    rows.push_back(total);
  }
  return rows;
}

bool is_marked_for_inductor(const Region& region) {
  return region.kind == "annotate" &&
         region.name.find("compile_with_inductor") != std::string::npos;
}

}  // namespace shardlens::graph
