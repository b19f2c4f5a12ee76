#include "server/analysis/sync_conditions.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string_view>

#include "server/syntax/surroundings.h"

namespace shardlens {
namespace {

using syntax::loop_around;
using syntax::Node;

/// The alternatives of a condition: by a spelling that ignores layout and negation, the text.
using Alternatives = std::map<std::string, std::string>;

/// What the loop assigns to a name, if it does so once.
Node binding_of(const Node& name, const Node& loop) {
  std::vector<Node> values;
  loop.walk([&](const Node& node, int /*depth*/) {
    if (!node.kind().ends_with("assignment")) return true;
    const Node left = node.field("left"), right = node.field("right");
    const std::vector<Node> names = left.named_children(), parts = right.named_children();
    if (left.text() == name.text()) values.push_back(node.kind() == "assignment" ? right : Node());
    for (std::size_t at = 0; left.kind() == "pattern_list" && at < names.size(); ++at) {
      const bool pairs_up = right.kind() == "expression_list" && parts.size() == names.size();
      if (names[at].text() == name.text()) values.push_back(pairs_up ? parts[at] : Node());
    }
    return true;
  });
  return values.size() == 1 && !values[0].range().contains(name.range()) ? values[0] : Node();
}

void add_alternatives(const Node& node, bool holds, const Node& loop, int depth,
                      Alternatives& all) {
  constexpr int kDeepest = 16;
  const auto add = [&](const Node& part, bool part_holds) {
    if (depth < kDeepest) add_alternatives(part, part_holds, loop, depth + 1, all);
  };
  const std::string_view kind = node.kind();
  if (kind == "parenthesized_expression") return add(node.named_children().at(0), holds);
  if (kind == "not_operator") return add(node.field("argument"), !holds);
  if (kind == "boolean_operator" && node.field("operator").text() == (holds ? "or" : "and")) {
    add(node.field("left"), holds);
    return add(node.field("right"), holds);
  }
  if (const Node bound = kind == "identifier" ? binding_of(node, loop) : Node()) {
    return add(bound, holds);
  }
  std::string spelling(node.text());
  std::erase_if(spelling, [](char c) { return c == ' ' || c == '\n' || c == '\r'; });
  // A remainder on its own means that it is not zero.
  if (kind == "binary_operator" && node.field("operator").text() == "%") spelling += "!=0";
  if (const auto at = spelling.find("!="); at != std::string::npos && kind != "boolean_operator") {
    spelling[at] = '=';
    holds = !holds;
  }
  all.emplace((holds ? "" : "not ") + spelling, node.text());
}

Alternatives alternatives_of(const Node& condition, bool holds, const Node& loop) {
  Alternatives all;
  add_alternatives(condition, holds, loop, 0, all);
  return all;
}

/// The gradients are reduced when `condition` has the value `holds`.
struct Switch {
  Node condition;
  bool holds = true;
};

std::optional<Switch> switch_at(const Node& attribute) {
  const std::string_view name = attribute.field("attribute").text();
  const Node user = attribute.parent();
  if (name == "require_backward_grad_sync" && user.field("left") == attribute) {
    return Switch{user.field("right")};
  }
  const std::vector<Node> arguments = user.field("arguments").named_children();
  if (name == "set_requires_gradient_sync" && !arguments.empty()) return Switch{arguments[0]};
  if (name != "no_sync") return std::nullopt;
  for (Node inner = attribute; inner && inner != loop_around(attribute); inner = inner.parent()) {
    const Node outer = inner.parent();
    if (outer.kind() == "conditional_expression") {
      const std::vector<Node> parts = outer.named_children();
      return Switch{parts.at(1), inner != parts.at(0)};
    }
    if (outer.kind() == "if_statement" && outer.field("alternative").kind() != "elif_clause") {
      return Switch{outer.field("condition"), inner != outer.field("consequence")};
    }
  }
  return std::nullopt;
}

void compare_with_branches(const std::string& file, const Switch& sync, const Node& loop,
                           std::vector<WiderCondition>& found) {
  const Alternatives reduced = alternatives_of(sync.condition, sync.holds, loop);
  loop.walk([&](const Node& branch, int /*depth*/) {
    if (branch.kind() != "if_statement") return true;
    const Node condition = branch.field("condition"), body = branch.field("consequence");
    Alternatives extra = alternatives_of(condition, true, loop);
    const auto shared =
        std::erase_if(extra, [&](auto& one) { return reduced.contains(one.first); });
    const bool may_make_up = body.text().find("reduce") != std::string_view::npos ||
                             body.text().find("sync_") != std::string_view::npos;
    if (shared > 0 && shared == reduced.size() && !extra.empty() && !may_make_up) {
      found.push_back({.sync = {file, sync.condition.range()},
                       .condition = {file, condition.range()},
                       .body = {file, body.range()},
                       .loop = {file, loop.range()},
                       .extra = extra.begin()->second});
    }
    return true;
  });
}

}  // namespace

std::vector<WiderCondition> find_wider_conditions(const Sources& sources) {
  std::set<std::string> files;
  for (const char* needle : {".no_sync", "_backward_grad_sync", "_requires_gradient_sync"}) {
    for (std::string& file : sources.files_with(needle)) files.insert(std::move(file));
  }
  std::vector<WiderCondition> found;
  for (const std::string& file : files) {
    sources.document(file)->root().walk([&](const Node& node, int /*depth*/) {
      const std::optional<Switch> sync =
          node.kind() == "attribute" ? switch_at(node) : std::nullopt;
      if (sync) compare_with_branches(file, *sync, loop_around(node), found);
      return true;
    });
  }
  return found;
}

}  // namespace shardlens
