#pragma once

#include <string_view>
#include <vector>

#include "server/syntax/node.h"

/// The statement, the loop and the function around a node.
namespace shardlens::syntax {

/// The function, or else the module.
Node scope_of(Node node);
/// Within the same function; an empty node if there is none.
Node loop_around(Node node);
/// The names that the statement around `value` binds.
std::vector<Node> targets_of(const Node& value);

/// Whether `test` holds for `node` or for anything around it in its statement.
template <typename Test>
bool within(Node node, const Test& test) {
  for (; node && node.kind() != "block" && node.kind() != "module"; node = node.parent()) {
    if (test(node)) {
      return true;
    }
  }
  return false;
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

}  // namespace shardlens::syntax
