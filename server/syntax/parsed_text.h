#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include <tree_sitter/api.h>

#include "protocol/source_range.h"

namespace shardlens::syntax {

/// What the copies of a document and their nodes share. Private to this layer.
struct ParsedText {
  explicit ParsedText(std::string source);

  [[nodiscard]] std::string_view line(int number) const;
  [[nodiscard]] std::size_t offset_of(Point point) const;
  [[nodiscard]] Point point_at(std::size_t offset) const;

  std::string text;
  std::vector<std::size_t> line_starts;
  std::unique_ptr<TSTree, decltype(&ts_tree_delete)> tree{nullptr, ts_tree_delete};
};

}  // namespace shardlens::syntax
