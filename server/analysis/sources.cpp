#include "server/analysis/sources.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <set>

#include "server/syntax/expressions.h"

namespace shardlens {
namespace {

using syntax::Node;

constexpr std::size_t kLongestExcerpt = 48;

bool ends_expression(const Node& node) {
  return !node || node.kind() == "block" || node.kind() == "module";
}

/// Whether `test` holds for `node` or for anything around it in its statement.
template <typename Test>
bool within(Node node, const Test& test) {
  for (; !ends_expression(node); node = node.parent()) {
    if (test(node)) {
      return true;
    }
  }
  return false;
}

bool is_condition(const Node& node) {
  const Node parent = node.parent();
  return parent.field("condition") == node || parent.kind() == "if_clause" ||
         parent.kind() == "conditional_expression" ||
         (parent.kind() == "for_statement" && parent.field("right") == node);
}

bool is_scaling(const Node& node) {
  const std::string_view operation = node.field("operator").text();
  return operation.starts_with('/') || operation.starts_with('*');
}

/// Whether some mention of `name` below `scope` passes `test`.
template <typename Test>
bool any_mention(const Node& scope, std::string_view name, const Test& test) {
  bool found = false;
  scope.walk([&](const Node& node, int /*depth*/) {
    if ((node.kind() == "identifier" || node.kind() == "attribute") && node.text() == name) {
      found = found || test(node);
    }
    return !found;
  });
  return found;
}

Node scope_of(Node node) {
  while (node.parent() && node.kind() != "function_definition") {
    node = node.parent();
  }
  return node;
}

/// The names that the statement around `value` binds.
std::vector<Node> targets_of(const Node& value) {
  std::vector<Node> targets;
  within(value, [&](const Node& outer) {
    if (outer.kind() == "assignment" || outer.kind() == "augmented_assignment") {
      outer.field("left").walk([&](const Node& part, int /*depth*/) {
        const bool name = part.kind() == "identifier" || part.kind() == "attribute";
        if (name) {
          targets.push_back(part);
        }
        return !name;
      });
    }
    return false;
  });
  return targets;
}

/// Whether `test` holds around `value`, or around a name that it is passed on to.
template <typename Test>
bool flows_into(const Node& value, const Test& test) {
  std::set<std::string_view> followed;
  for (std::vector<Node> pending{value}; !pending.empty();) {
    const Node next = pending.back();
    pending.pop_back();
    if (within(next, test)) {
      return true;
    }
    for (const Node& target : targets_of(next)) {
      Node scope = scope_of(target);
      while (target.kind() == "attribute" && scope.parent()) {
        scope = scope.parent();
      }
      if (followed.insert(target.text()).second) {
        any_mention(scope, target.text(), [&](const Node& mention) {
          pending.push_back(mention);
          return false;
        });
      }
    }
  }
  return false;
}

/// Whether a branch surely goes on without the other ranks. A function of the user's may call them.
bool stays_local(const Node& branch) {
  static const std::set<std::string_view> kBuiltins = {"len", "int", "float", "str"};
  static const std::set<std::string_view> kMethods = {
      "append", "detach", "empty_cache", "format",    "get_rank",
      "item",   "update", "write",       "zero_grad", "add_scalar"};
  const auto reports = [](std::string_view callee) {
    return std::ranges::any_of(std::array{"print", "log", "LOG", "warn"}, [&](const char* word) {
      return callee.find(word) != std::string_view::npos;
    });
  };
  bool is_local = true;
  branch.walk([&](const Node& node, int /*depth*/) {
    const Node callee = node.field("function");
    is_local = is_local && node.kind() != "raise_statement" &&
               (node.kind() != "call" || kBuiltins.contains(callee.text()) ||
                reports(callee.text()) || kMethods.contains(callee.field("attribute").text()));
    return is_local;
  });
  return is_local;
}

/// What a block leaves out by its last statement, if that is a jump.
std::optional<TextRange> left_by(const Node& block, Point branch) {
  const std::vector<Node> statements = block.named_children();
  const std::string_view last = statements.empty() ? "" : statements.back().kind();
  if (last == "return_statement") return TextRange{branch, scope_of(block).range().end};
  Node loop = last == "continue_statement" || last == "break_statement" ? block : Node();
  while (loop && loop.kind() != "for_statement" && loop.kind() != "while_statement")
    loop = loop.parent();
  if (!loop) return std::nullopt;
  return last == "break_statement" ? loop.range() : TextRange{branch, loop.range().end};
}

std::optional<Sources::Skip> skip_around(const Node& value) {
  Node branch;
  within(value, [&](const Node& outer) {
    if (outer.kind() == "if_statement") branch = outer;
    return static_cast<bool>(branch);
  });
  const Node then = branch.field("consequence"), otherwise = branch.field("alternative");
  if (!branch || otherwise.kind() == "elif_clause") return std::nullopt;
  for (const Node& idle : {otherwise.field("body"), then}) {
    const std::optional<TextRange> left = left_by(idle, branch.range().begin);
    if (stays_local(idle) && (left || otherwise || !left_by(then, {}))) {
      return Sources::Skip{.condition = branch.field("condition").range(),
                           .guarded = left.value_or(branch.range())};
    }
  }
  return std::nullopt;
}

/// What `value` decides at once, or through a name that is bound only there.
std::optional<Sources::Skip> skip_in_function(const Node& value) {
  std::optional<Sources::Skip> skip = skip_around(value);
  const std::vector<Node> targets = targets_of(value);
  if (skip || targets.size() != 1) return skip;
  const Node& target = targets.front();
  const bool is_bound_again =
      any_mention(scope_of(target), target.text(), [&](const Node& mention) {
        if (!skip && mention.range().begin > target.range().begin) skip = skip_around(mention);
        return mention != target && std::ranges::count(targets_of(mention), mention) > 0;
      });
  return is_bound_again ? std::nullopt : skip;
}

}  // namespace

Sources::Sources(const Capture& capture) {
  const auto add = [&](const std::shared_ptr<const Trace>& trace) {
    if (trace) {
      for (const SourceFile& file : trace->files) {
        texts_.try_emplace(file.path, &file.text);
      }
    }
  };
  for (const auto& [rank, trace] : capture.ranks) {
    add(trace);
  }
  add(capture.dynamo);
  add(capture.exported);
  add(capture.validation);
}

std::vector<std::string> Sources::files_with(std::string_view needle) const {
  std::vector<std::string> paths;
  for (const auto& [path, text] : texts_) {
    if (text->find(needle) != std::string::npos) {
      paths.push_back(path);
    }
  }
  return paths;
}

const syntax::Document* Sources::document(const std::string& path) const {
  const auto text = texts_.find(path);
  return text == texts_.end() ? nullptr
                              : &documents_.try_emplace(path, *text->second).first->second;
}

Node Sources::node(const Location& location) const {
  const syntax::Document* parsed = document(location.file);
  return parsed == nullptr || location.range.begin.line == 0
             ? Node()
             : parsed->root().covering(location.range);
}

std::optional<syntax::CallSite> Sources::call(const Location& location) const {
  const syntax::Document* parsed = document(location.file);
  return parsed == nullptr ? std::nullopt : syntax::call_at(*parsed, location.range);
}

std::string Sources::excerpt(const Location& location) const {
  const syntax::Document* parsed = document(location.file);
  if (parsed == nullptr || location.range.begin.line != location.range.end.line) {
    return {};
  }
  const std::string_view code = parsed->slice(location.range);
  return code.size() <= kLongestExcerpt ? std::string(code) : std::string();
}

std::string Sources::assigned_name(const Location& location) const {
  std::string name;
  within(node(location), [&](const Node& outer) {
    if (outer.kind() == "assignment" || outer.kind() == "augmented_assignment") {
      name = outer.field("left").text();
    }
    return !name.empty();
  });
  return name;
}

bool Sources::steers_control(const Location& location) const {
  return flows_into(node(location), is_condition);
}

std::optional<Sources::Skip> Sources::skip_decided_by(const Trace& trace, const Op& read) const {
  for (Id id = trace.contexts[read.context].frame; id != kNone; id = trace.frames[id].caller) {
    const Location place = trace.location_of_frame(id);
    if (std::optional<Skip> skip = skip_in_function(node(place))) {
      skip->file = place.file;
      skip->deciding = {place.range.begin, skip->condition.end};
      within(node(place), [&](const Node& outer) {
        skip->deciding.begin = outer.range().begin;
        return false;
      });
      return skip;
    }
    if (!is_returned(place)) break;
  }
  return std::nullopt;
}

bool Sources::flows_to(const Location& location, const Location& use) const {
  return location.file == use.file &&
         flows_into(node(location), [&](const Node& outer) { return outer.range() == use.range; });
}

bool Sources::is_returned(const Location& location) const {
  return flows_into(node(location), [](const Node& outer) {
    return outer.kind() == "return_statement" || outer.kind() == "lambda";
  });
}

bool Sources::may_be_divided(const Location& location) const {
  const Node value = node(location);
  return !value || flows_into(value, [](const Node& outer) {
    const std::string_view target = outer.field("left").kind();
    const bool stores =
        outer.kind().ends_with("assignment") && (target == "attribute" || target == "subscript");
    return stores || is_scaling(outer) || outer.kind() == "return_statement" ||
           outer.kind() == "yield" || outer.field("function").field("attribute").text() == "append";
  });
}

bool Sources::mentioned_after(const Location& location, std::string_view name) const {
  const syntax::Document* parsed = document(location.file);
  if (parsed == nullptr) {
    return true;
  }
  const Point end = syntax::statement_at(*parsed, location.range.begin).end;
  return any_mention(scope_of(node(location)), name,
                     [&](const Node& mention) { return mention.range().begin >= end; });
}

}  // namespace shardlens
