#include "server/workspace/watched_sources.h"

#include <utility>

#include "server/syntax/document.h"
#include "server/syntax/fingerprint.h"

namespace shardlens {

WatchedSources::WatchedSources(const std::set<std::string>& paths, Buffers buffers)
    : paths_(paths), texts_(std::move(buffers)) {
  for (const std::string& path : paths_) texts_.emplace(path, source_text(path, texts_));
}

std::vector<std::string> WatchedSources::learn(const Capture& capture) {
  std::vector<std::string> added;
  for (const auto& [path, file] : files_of(capture)) {
    if (!paths_.insert(path).second) continue;
    if (!texts_.contains(path)) texts_[path] = std::make_shared<const std::string>(file->text);
    added.push_back(path);
  }
  return added;
}

bool WatchedSources::has_changed(const std::string& path, const Buffers& buffers) {
  if (!paths_.contains(path)) return false;
  const auto before = texts_.at(path);
  const auto now = source_text(path, buffers);
  if (!before || !now) return before != now;
  if (*before == *now) return false;
  const auto [known, is_new] = fingerprints_.try_emplace(path);
  if (is_new) known->second = syntax::fingerprint(syntax::Document(*before));
  return known->second != syntax::fingerprint(syntax::Document(*now));
}

std::map<std::string, const SourceFile*> files_of(const Capture& capture) {
  std::map<std::string, const SourceFile*> files;
  const auto add = [&](const std::shared_ptr<const Trace>& trace) {
    if (!trace) return;
    for (const SourceFile& file : trace->files) files.emplace(file.path, &file);
  };
  for (const auto& [rank, trace] : capture.ranks) add(trace);
  for (const auto& trace : {capture.dynamo, capture.exported, capture.validation}) add(trace);
  return files;
}

}  // namespace shardlens
