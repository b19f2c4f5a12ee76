#include "server/features/graph/line_writer.h"

#include <fmt/core.h>

namespace shardlens {

LineWriter& LineWriter::plain(std::string_view text) {
  for (std::size_t index = 0; index < text.size(); ++index) {
    const auto byte = static_cast<unsigned char>(text[index]);
    // U+0080 to U+009F, which terminals obey too, are C2 80 to C2 9F in UTF-8.
    const bool is_c1 = byte == 0xC2 && index + 1 < text.size() &&
                       (static_cast<unsigned char>(text[index + 1]) & 0xE0) == 0x80;
    if (is_c1 || byte < 0x20 || byte == 0x7F) {
      index += is_c1 ? 1 : 0;
      line.text += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[index]));
    } else {
      line.text += text[index];
    }
  }
  return *this;
}

LineWriter& LineWriter::token(GraphToken token, std::string_view text, Id tensor) {
  const auto begin = static_cast<int>(line.text.size());
  plain(text);
  if (!text.empty()) {
    line.spans.push_back({begin, static_cast<int>(line.text.size()), token, tensor});
  }
  return *this;
}

LineWriter& LineWriter::remark(std::string_view text) {
  if (text.empty()) {
    return *this;
  }
  if (in_remark_) {
    plain("; ").plain(text);
    line.spans.back().end = static_cast<int>(line.text.size());
    return *this;
  }
  in_remark_ = true;
  plain(line.text.find_first_not_of(' ') == std::string::npos ? "" : "  ");
  return token(GraphToken::kComment, fmt::format("# {}", text));
}

}  // namespace shardlens
