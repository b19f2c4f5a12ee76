#include "server/syntax/document.h"

#include <algorithm>
#include <utility>

#include "server/syntax/parsed_text.h"

extern "C" const TSLanguage* tree_sitter_python();

namespace shardlens::syntax {

Document::Document(std::string text) : parsed_(std::make_shared<ParsedText>(std::move(text))) {}

const std::string& Document::text() const { return parsed_->text; }

Node Document::root() const { return {parsed_.get(), ts_tree_root_node(parsed_->tree.get())}; }

int Document::line_count() const { return static_cast<int>(parsed_->line_starts.size()); }

std::string_view Document::line(int number) const { return parsed_->line(number); }

std::size_t Document::offset_of(Point point) const { return parsed_->offset_of(point); }

Point Document::point_at(std::size_t offset) const { return parsed_->point_at(offset); }

std::string_view Document::slice(const TextRange& range) const {
  const std::size_t begin = offset_of(range.begin);
  return std::string_view(text()).substr(begin, std::max(begin, offset_of(range.end)) - begin);
}

ParsedText::ParsedText(std::string source) : text(std::move(source)), line_starts{0} {
  // Python ends a line at a lone CR; the grammar does not.
  std::string parsed = text;
  for (std::size_t i = 0; i < parsed.size(); ++i) {
    if (parsed[i] == '\r' && parsed[i + 1] != '\n') parsed[i] = '\n';
    if (parsed[i] == '\n') line_starts.push_back(i + 1);
  }
  const std::unique_ptr<TSParser, decltype(&ts_parser_delete)> parser(ts_parser_new(),
                                                                      ts_parser_delete);
  ts_parser_set_language(parser.get(), tree_sitter_python());
  tree.reset(ts_parser_parse_string(parser.get(), nullptr, parsed.data(), parsed.size()));
}

std::string_view ParsedText::line(int number) const {
  if (number < 1 || std::cmp_greater(number, line_starts.size())) return {};
  const std::size_t begin = line_starts[number - 1];
  const std::size_t end =
      std::cmp_less(number, line_starts.size()) ? line_starts[number] : text.size();
  std::string_view found = std::string_view(text).substr(begin, end - begin);
  while (found.ends_with('\n') || found.ends_with('\r')) found.remove_suffix(1);
  return found;
}

std::size_t ParsedText::offset_of(Point point) const {
  if (point.line < 1) return 0;
  if (std::cmp_greater(point.line, line_starts.size())) return text.size();
  return line_starts[point.line - 1] +
         std::min<std::size_t>(std::max(point.column, 0), line(point.line).size());
}

Point ParsedText::point_at(std::size_t offset) const {
  offset = std::min(offset, text.size());
  const auto next = std::upper_bound(line_starts.begin(), line_starts.end(), offset);
  return {static_cast<int>(next - line_starts.begin()), static_cast<int>(offset - *(next - 1))};
}

}  // namespace shardlens::syntax
