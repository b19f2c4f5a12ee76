#include "server/analysis/graph/stems.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <optional>

#include "server/analysis/graph/layers.h"
#include "server/syntax/expressions.h"

namespace shardlens::graph {
namespace {

/// "x" for `x` and for `self.x`; empty for a target that is no name, such as `cache[0]` or `_`.
std::string plain_name(std::string_view target) {
  if (target == "_" || target.find_first_of("[( \t\r\n\\") != std::string_view::npos) {
    return {};
  }
  return std::string(target.substr(target.rfind('.') + 1));
}

bool is_models_forward(const Context& context) {
  return context.phase == Phase::kForward && context.agent.empty();
}

class SourceNames {
 public:
  explicit SourceNames(const Draft& draft)
      : draft_(draft),
        graph_(draft.graph),
        trace_(*graph_.trace),
        names_(graph_.tensors.size()),
        files_(trace_.files.size()) {}

  std::vector<std::string> run() && {
    name_sighted(/*parameters=*/false);
    if (trace_.sightings.empty()) {
      name_assigned();
    }
    name_module_outputs();
    name_sighted(/*parameters=*/true);
    return std::move(names_);
  }

 private:
  struct File {
    syntax::Document document;
    std::map<TextRange, syntax::Binding> bindings;
  };

  const File& file(Id id) {
    std::optional<File>& parsed = files_[id];
    if (!parsed) {
      parsed = File{.document = syntax::Document(trace_.files[id].text)};
      for (const syntax::Binding& binding : syntax::bindings(parsed->document)) {
        parsed->bindings.emplace(binding.range, binding);
      }
    }
    return *parsed;
  }

  void offer(Id tensor, std::string name) {
    if (tensor != kNone && names_[tensor].empty()) {
      names_[tensor] = std::move(name);
    }
  }

  void name_sighted(bool parameters) {
    const Id first_op = graph_.nodes.empty() ? 0 : graph_.nodes.front().op;
    for (const Sighting& sighting : trace_.sightings) {
      if (sighting.subject != Sighting::Subject::kValue || !sighting.label.empty()) {
        continue;
      }
      const Id tensor = draft_.tensor_of[sighting.id];
      if (tensor == kNone) {
        continue;
      }
      const SourceRange& where = trace_.ranges[sighting.range];
      const auto& bindings = file(where.file).bindings;
      const auto binding = bindings.find(where.range);
      if (binding == bindings.end() ||
          (binding->second.kind == syntax::Binding::Kind::kParameter) != parameters) {
        continue;
      }
      // An input is known by the name that it has when the step begins, not by its maker's.
      if (!parameters && sighting.before <= first_op &&
          binding->second.kind == syntax::Binding::Kind::kAssignment) {
        names_[tensor].clear();
      }
      offer(tensor, plain_name(binding->second.text));
    }
  }

  static Id result_of(const Node& node) {
    if (!node.outputs.empty()) {
      return node.outputs.front();
    }
    return node.writes.empty() ? kNone : node.writes.front();
  }

  /// The context of the next node if that is a forward one too; else a blank one.
  [[nodiscard]] Context context_after(Id index) const {
    if (index + 1 == std::ssize(graph_.nodes)) {
      return {};
    }
    const Context& next = trace_.contexts[graph_.nodes[index + 1].context];
    return is_models_forward(next) ? next : Context{};
  }

  [[nodiscard]] bool is_on_stack(Id frame, Id stack) const {
    while (stack != kNone && stack != frame) {
      stack = trace_.frames[stack].caller;
    }
    return stack == frame;
  }

  std::string assigned_name(Id range) {
    const auto [entry, is_new] = assigned_.try_emplace(range);
    if (is_new) {
      const SourceRange& where = trace_.ranges[range];
      syntax::Node value = file(where.file).document.root().covering(where.range);
      while (value.parent().kind() == "parenthesized_expression") {
        value = value.parent();
      }
      const syntax::Node target = value.parent().field("left");
      if (value.parent().kind() == "assignment" && value.parent().field("right") == value &&
          (target.kind() == "identifier" || target.kind() == "attribute")) {
        entry->second = plain_name(target.text());
      }
    }
    return entry->second;
  }

  /// An exported graph has no sightings. There the last node of an expression holds its value.
  void name_assigned() {
    const std::vector<Id> layers = find_layers(trace_);
    const auto layer_of = [&](const Context& context) {
      return context.module == kNone ? kNone : layers[context.module];
    };
    for (Id index = 0; index < std::ssize(graph_.nodes); ++index) {
      const Context& context = trace_.contexts[graph_.nodes[index].context];
      const Context next = context_after(index);
      // A loop calls each layer from the same frame.
      const bool loops =
          layer_of(context) != kNone && layer_of(next) != kNone &&
          trace_.modules[layer_of(context)].parent == trace_.modules[layer_of(next)].parent &&
          layer_of(context) != layer_of(next);
      for (Id frame = is_models_forward(context) ? context.frame : kNone; frame != kNone;
           frame = trace_.frames[frame].caller) {
        const bool goes_on = is_on_stack(frame, next.frame);
        if (!goes_on || loops) {
          offer(result_of(graph_.nodes[index]), assigned_name(trace_.frames[frame].range));
        }
        if (goes_on) {
          break;
        }
      }
    }
  }

  void name_module_outputs() {
    std::vector<bool> has_children(trace_.modules.size());
    for (const Module& module : trace_.modules) {
      if (module.parent != kNone) {
        has_children[module.parent] = true;
      }
    }
    for (Id index = 0; index < std::ssize(graph_.nodes); ++index) {
      const Context& context = trace_.contexts[graph_.nodes[index].context];
      if (!is_models_forward(context) || context.module == kNone || has_children[context.module] ||
          context_after(index).module == context.module) {
        continue;
      }
      const std::string& path = trace_.modules[context.module].path;
      if (!is_numbered(path)) {
        offer(result_of(graph_.nodes[index]), plain_name(path));
      }
    }
  }

  const Draft& draft_;
  const Graph& graph_;
  const Trace& trace_;
  std::vector<std::string> names_;
  std::vector<std::optional<File>> files_;
  std::map<Id, std::string> assigned_;  ///< By range.
};

}  // namespace

std::vector<std::string> names_in_source(const Draft& draft) { return SourceNames(draft).run(); }

std::string_view operator_stem(std::string_view call_name) {
  const std::string_view rest = call_name.substr(call_name.find('.') + 1);
  std::string_view stem = rest.substr(0, rest.find('.'));
  stem.remove_prefix(std::min(stem.find_first_not_of('_'), stem.size()));
  return stem.substr(0, stem.find_last_not_of('_') + 1);
}

}  // namespace shardlens::graph
