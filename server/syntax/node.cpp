#include "server/syntax/node.h"

#include <memory>

#include "server/syntax/parsed_text.h"

namespace shardlens::syntax {

Node::Node(const ParsedText* parsed, const TSNode& node)
    : parsed_(parsed), context_(std::to_array(node.context)), id_(node.id) {}

TSNode Node::raw() const {
  return {{context_[0], context_[1], context_[2], context_[3]}, id_, parsed_->tree.get()};
}

std::string_view Node::kind() const { return *this ? ts_node_type(raw()) : ""; }

bool Node::is_named() const { return *this && ts_node_is_named(raw()); }

bool Node::is_trivia() const { return *this && ts_node_is_extra(raw()) && !is_error(); }

bool Node::is_error() const {
  return *this && (ts_node_is_error(raw()) || ts_node_is_missing(raw()));
}

bool Node::contains_error() const { return *this && (is_error() || ts_node_has_error(raw())); }

TextRange Node::range() const {
  if (!*this) return {};
  return {parsed_->point_at(ts_node_start_byte(raw())), parsed_->point_at(ts_node_end_byte(raw()))};
}

std::string_view Node::text() const {
  if (!*this) return {};
  const std::uint32_t begin = ts_node_start_byte(raw());
  return std::string_view(parsed_->text).substr(begin, ts_node_end_byte(raw()) - begin);
}

Node Node::parent() const { return *this ? Node(parsed_, ts_node_parent(raw())) : Node(); }

Node Node::field(std::string_view name) const {
  if (!*this) return {};
  return {parsed_, ts_node_child_by_field_name(raw(), name.data(), name.size())};
}

bool Node::has_children() const { return *this && ts_node_child_count(raw()) > 0; }

std::vector<Node> Node::children() const {
  std::vector<Node> found;
  walk([&](const Node& node, int depth) {
    if (depth == 1) found.push_back(node);
    return depth == 0;
  });
  return found;
}

std::vector<Node> Node::named_children() const {
  std::vector<Node> found = children();
  std::erase_if(found, [](const Node& child) { return !child.is_named() || child.is_trivia(); });
  return found;
}

Node Node::covering(const TextRange& range) const {
  if (!*this) return {};
  return {parsed_, ts_node_descendant_for_byte_range(raw(), parsed_->offset_of(range.begin),
                                                     parsed_->offset_of(range.end))};
}

void Node::walk(const std::function<bool(const Node&, int)>& enter) const {
  if (!*this) return;
  TSTreeCursor cursor = ts_tree_cursor_new(raw());
  const std::unique_ptr<TSTreeCursor, decltype(&ts_tree_cursor_delete)> owner(
      &cursor, ts_tree_cursor_delete);
  for (int depth = 0;;) {
    if (enter(Node(parsed_, ts_tree_cursor_current_node(&cursor)), depth) &&
        ts_tree_cursor_goto_first_child(&cursor)) {
      ++depth;
      continue;
    }
    while (depth > 0 && !ts_tree_cursor_goto_next_sibling(&cursor)) {
      ts_tree_cursor_goto_parent(&cursor);
      --depth;
    }
    if (depth == 0) return;
  }
}

}  // namespace shardlens::syntax
