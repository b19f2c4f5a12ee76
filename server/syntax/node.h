#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "protocol/source_range.h"

struct TSNode;

namespace shardlens::syntax {

struct ParsedText;

/// A node of a document's tree, or none. Every question to no node has an empty answer, so calls
/// can be chained. Kinds and fields are tree-sitter-python's: "call", "function", "arguments".
class Node {
 public:
  Node() = default;
  Node(const ParsedText* parsed, const TSNode& node);

  explicit operator bool() const { return id_ != nullptr; }
  bool operator==(const Node& other) const { return id_ == other.id_; }

  [[nodiscard]] std::string_view kind() const;
  /// False for punctuation and keywords, whose kind is their text.
  [[nodiscard]] bool is_named() const;
  /// A comment or a backslash at the end of a line.
  [[nodiscard]] bool is_trivia() const;
  /// Text that could not be parsed, or a token that is missing.
  [[nodiscard]] bool is_error() const;
  [[nodiscard]] bool contains_error() const;
  [[nodiscard]] TextRange range() const;
  [[nodiscard]] std::string_view text() const;

  [[nodiscard]] Node parent() const;
  [[nodiscard]] Node field(std::string_view name) const;
  [[nodiscard]] bool has_children() const;
  /// All children, with punctuation and trivia.
  [[nodiscard]] std::vector<Node> children() const;
  /// The children that are neither punctuation, keywords nor trivia.
  [[nodiscard]] std::vector<Node> named_children() const;
  /// The smallest node, this one or below, that covers `range`.
  [[nodiscard]] Node covering(const TextRange& range) const;

  /// Visits this node and all below it in the order of the text, at any depth of nesting.
  /// The children of a node are skipped when `enter` returns false for it.
  void walk(const std::function<bool(const Node& node, int depth)>& enter) const;

 private:
  [[nodiscard]] TSNode raw() const;

  const ParsedText* parsed_ = nullptr;
  // The members of a TSNode, which keeps tree-sitter's header out of this one.
  std::array<std::uint32_t, 4> context_{};
  const void* id_ = nullptr;
};

}  // namespace shardlens::syntax
