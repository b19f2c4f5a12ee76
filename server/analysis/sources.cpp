#include "server/analysis/sources.h"

#include <algorithm>
#include <cstddef>
#include <set>

#include "server/syntax/expressions.h"
#include "server/syntax/surroundings.h"

namespace shardlens {
namespace {

using syntax::any_mention;
using syntax::Node;
using syntax::scope_of;
using syntax::targets_of;
using syntax::within;

constexpr std::size_t kLongestExcerpt = 48;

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
