#pragma once

#include <string_view>

#include "server/features/graph/graph_document.h"

namespace shardlens {

/// Builds one highlighted line. Control characters in what it is given become visible escapes.
class LineWriter {
 public:
  explicit LineWriter(int indent = 0) {
    line.text.assign(static_cast<std::size_t>(indent) * 2, ' ');
  }

  LineWriter& plain(std::string_view text);
  LineWriter& token(GraphToken token, std::string_view text, Id tensor = kNone);
  /// Starts the comment at the end of the line, or goes on with it after a separator.
  LineWriter& remark(std::string_view text);

  GraphLine line;

 private:
  bool in_remark_ = false;
};

}  // namespace shardlens
