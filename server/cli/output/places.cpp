#include "server/cli/output/places.h"

#include <algorithm>

#include <fmt/format.h>

#include "server/workspace/files.h"

namespace shardlens::cli {

Places::Places(const Outcome& outcome, std::filesystem::path base) : base_(std::move(base)) {
  const auto add = [&](const std::shared_ptr<const Trace>& trace) {
    if (!trace) return;
    for (const SourceFile& file : trace->files) lines_.try_emplace(file.path, file.text);
  };
  for (const TargetOutcome& target : outcome.targets) {
    for (const auto& [rank, trace] : target.capture.ranks) add(trace);
    add(target.capture.dynamo);
    add(target.capture.exported);
    add(target.capture.validation);
  }
}

Place Places::place(const Location& location) const {
  const auto [begin, end] = location.range;
  if (begin.line < 1) return {path(location.file)};
  const LineIndex& index = lines(location.file);
  const Point last = std::max(begin, end);
  return {path(location.file), begin.line, index.character_column(begin), last.line,
          index.character_column(last)};
}

std::string Places::path(const std::string& file) const {
  const std::filesystem::path relative = std::filesystem::path(file).lexically_relative(base_);
  return relative.empty() || *relative.begin() == ".." ? file : relative.string();
}

std::string Places::spell(const Location& location) const {
  const Place at = place(location);
  if (location.range.begin.line < 1) return shortest_path(location.file);
  return fmt::format("{}:{}:{}", shortest_path(location.file), at.line, at.column);
}

std::string Places::spell_line(const Location& location) const {
  const int line = location.range.begin.line;
  const std::string file = shortest_path(location.file);
  return line < 1 ? file : fmt::format("{}:{}", file, line);
}

std::string Places::shortest_path(const std::string& file) const {
  const std::string relative = std::filesystem::path(file).lexically_relative(base_).string();
  return !relative.empty() && relative.size() < file.size() ? relative : path(file);
}

const LineIndex& Places::lines(const std::string& file) const {
  if (const auto known = lines_.find(file); known != lines_.end()) return known->second;
  return lines_.try_emplace(file, texts_read_[file] = try_read_file(file).value_or(""))
      .first->second;
}

std::filesystem::path repository_root(const std::filesystem::path& folder) {
  std::error_code unreadable;
  for (std::filesystem::path above = folder; above.has_relative_path();
       above = above.parent_path()) {
    if (std::filesystem::exists(above / ".git", unreadable)) return above;
  }
  return folder;
}

}  // namespace shardlens::cli
