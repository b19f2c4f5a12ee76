#include "server/analysis/skips.h"

#include <algorithm>
#include <array>
#include <set>
#include <string_view>
#include <vector>

#include "server/syntax/surroundings.h"

namespace shardlens {
namespace {

using syntax::Node;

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
  const bool jumps = last == "continue_statement" || last == "break_statement";
  const Node loop = jumps ? loop_around(block) : Node();
  if (!loop) return std::nullopt;
  return last == "break_statement" ? loop.range() : TextRange{branch, loop.range().end};
}

std::optional<Skip> skip_around(const Node& value) {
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
      return Skip{.condition = branch.field("condition").range(),
                  .guarded = left.value_or(branch.range())};
    }
  }
  return std::nullopt;
}

/// What `value` decides at once, or through a name that is bound only there.
std::optional<Skip> skip_in_function(const Node& value) {
  std::optional<Skip> skip = skip_around(value);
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

std::optional<Skip> skip_decided_by(const Trace& trace, const Op& read, const Sources& sources) {
  for (Id id = trace.contexts[read.context].frame; id != kNone; id = trace.frames[id].caller) {
    const Location place = trace.location_of_frame(id);
    if (std::optional<Skip> skip = skip_in_function(sources.node(place))) {
      skip->file = place.file;
      skip->deciding = {place.range.begin, skip->condition.end};
      within(sources.node(place), [&](const Node& outer) {
        skip->deciding.begin = outer.range().begin;
        return false;
      });
      return skip;
    }
    if (!sources.is_returned(place)) break;
  }
  return std::nullopt;
}

}  // namespace shardlens
