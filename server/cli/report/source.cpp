#include <algorithm>
#include <map>
#include <set>

#include <nlohmann/json.hpp>

#include "server/cli/report/sections.h"
#include "server/features/hover.h"
#include "server/features/inlay_hints.h"

namespace shardlens::cli {
namespace {

using nlohmann::json;

/// The hover of every expression that has one.
json hovers_of(const ExpressionIndex& index, const Variations& variations, const std::string& path,
               const Places& places) {
  // An expression's last character, such as a call's `)`, mostly belongs to no inner one.
  std::set<Point> points;
  for (const auto& [range, record] : index.file(path)->expressions) {
    points.insert({range.begin, {range.end.line, std::max(0, range.end.column - 1)}});
  }
  std::set<TextRange> seen;
  json hovers = json::array();
  for (const Point point : points) {
    const std::optional<Hover> hover = hover_at(index, path, point, {}, variations);
    if (!hover || !seen.insert(hover->range).second) continue;
    json entry = place_data({path, hover->range}, places);
    entry.erase("file");
    entry["text"] = render_plain_text(*hover);
    hovers.push_back(std::move(entry));
  }
  return hovers;
}

json marks_data(const ShownRank& rank, const std::string& path) {
  const LineIndex& lines = rank.places.lines(path);
  json hints = json::array();
  for (const InlayHint& hint : inlay_hints(rank.index, path)) {
    const Point end = hint.range.end;
    hints.push_back({{"line", end.line},
                     {"column", lines.position(end, PositionEncoding::kUtf16).character},
                     {"label", render_label(hint)}});
  }
  return {{"path", rank.places.path(path)},
          {"hints", hints},
          {"hovers", hovers_of(rank.index, rank.target.analysis.variations, path, rank.places)}};
}

}  // namespace

json files_data(const TargetOutcome& target, const Places& places) {
  // Only files that ran: a configuration can hold secrets in `env`.
  std::set<std::string> paths;
  for (const auto& [rank, trace] : target.capture.ranks) {
    for (const SourceFile& file : trace->files) paths.insert(file.path);
  }
  json files = json::array();
  for (const std::string& path : paths) {
    const LineIndex& lines = places.lines(path);
    json file = {{"path", places.path(path)}, {"lines", json::array()}};
    for (int number = 1; number <= lines.line_count(); ++number) {
      file["lines"].push_back(lines.line(number));
    }
    files.insert(path == target.capture.script ? files.begin() : files.end(), std::move(file));
  }
  return files;
}

json source_data(const ShownRank& rank) {
  json files = json::array();
  for (const SourceFile& file : rank.index.trace().files) {
    if (rank.index.file(file.path) != nullptr) files.push_back(marks_data(rank, file.path));
  }
  return files;
}

}  // namespace shardlens::cli
