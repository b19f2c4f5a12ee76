#include "server/syntax/surroundings.h"

namespace shardlens::syntax {

Node scope_of(Node node) {
  while (node.parent() && node.kind() != "function_definition") {
    node = node.parent();
  }
  return node;
}

Node loop_around(Node node) {
  while (node && node.kind() != "for_statement" && node.kind() != "while_statement") {
    node = node.kind() == "function_definition" ? Node() : node.parent();
  }
  return node;
}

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

}  // namespace shardlens::syntax
