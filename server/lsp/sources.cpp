#include "server/lsp/sources.h"

#include <filesystem>
#include <limits>
#include <ranges>
#include <utility>

#include "protocol/uri.h"
#include "server/workspace/files.h"

namespace shardlens::lsp {
namespace {

std::string without_final_slash(std::string path) {
  if (path.size() > 1 && path.ends_with('/')) path.pop_back();
  return path;
}

std::string read_source(const std::string& path) {
  std::error_code error;
  if (std::filesystem::file_size(path, error) > kMaxSourceBytes) return {};
  return try_read_file(path).value_or("");
}

}  // namespace

std::optional<std::string> Sources::path_of(const std::string& uri) const {
  for (const auto& [path, document] : open_) {
    if (document.uri == uri) return path;
  }
  const std::optional<std::string> path = path_of_uri(uri);
  return path ? std::optional(resolved(*path).string()) : std::nullopt;
}

std::string Sources::uri_of(const std::string& path) const {
  if (const OpenDocument* open = document(path)) return open->uri;
  for (const auto& [folder, spelled] : std::views::reverse(folder_spellings_)) {
    if (is_within(path, folder)) return uri_of_path(spelled + path.substr(folder.size()));
  }
  return uri_of_path(path);
}

void Sources::add_folder_spelling(const std::string& spelled) {
  folder_spellings_[resolved(spelled)] = without_final_slash(spelled);
}

void Sources::set_document(const std::string& path, OpenDocument document) {
  open_[path] = std::move(document);
}

void Sources::close_document(const std::string& path) {
  open_.erase(path);
  changed_on_disk(path);
}

void Sources::changed_on_disk(const std::string& path) {
  on_disk_.erase(path);
  changed_.insert(path);
}

const OpenDocument* Sources::document(const std::string& path) const {
  const auto found = open_.find(path);
  return found == open_.end() ? nullptr : &found->second;
}

std::shared_ptr<const SourceText> Sources::text(const std::string& path) const {
  if (const OpenDocument* open = document(path)) return open->text;
  std::shared_ptr<const SourceText>& text = on_disk_[path];
  if (!text) text = std::make_shared<SourceText>(read_source(path));
  return text;
}

std::optional<Place> Sources::place(const Provenance& provenance, const Location& location) const {
  if (location.file.empty()) return std::nullopt;
  const std::shared_ptr<const SourceText> now = text(location.file);
  std::optional<syntax::MappedRange> mapped = syntax::MappedRange{location.range};
  if (location.range.begin.line == 0) {
    mapped->range = {{1, 0}, {1, std::numeric_limits<int>::max()}};
  } else if (const RanFile* ran = provenance.file(location.file)) {
    mapped = now->carry(*ran, location.range);
  }
  if (!mapped) return std::nullopt;
  return Place{location.file, position_range(now->lines(), mapped->range, encoding), mapped->stale};
}

}  // namespace shardlens::lsp
