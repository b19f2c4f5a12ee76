#pragma once

#include <string>
#include <string_view>

#include "protocol/line_index.h"
#include "server/cli/terminal.h"

namespace shardlens::cli {

struct Underline {
  TextRange range;
  std::string_view label;  ///< Plain text, to stand after the marks.
  char mark = '^';
  Ink ink = Ink::kRed;
};

/// The source lines of a range for a terminal, numbered in a gutter `gutter` digits wide, with the
/// range underlined. The middle of a long range, and the far parts of a long line, are left out.
std::string render_excerpt(const LineIndex& lines, const Underline& underline, int gutter,
                           const Palette& palette);

}  // namespace shardlens::cli
