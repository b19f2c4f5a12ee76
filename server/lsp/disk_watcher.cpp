#include "server/lsp/disk_watcher.h"

#include <utility>

namespace shardlens::lsp {

void DiskWatcher::look_at(std::set<std::string> paths,
                          std::filesystem::file_time_type unchanged_until) {
  looking_.submit([this, paths = std::move(paths), unchanged_until] {
    std::map<std::string, Stamp> stamps;
    for (const std::string& path : paths) stamps[path] = stamp_of(path);
    return [this, stamps = std::move(stamps), unchanged_until] {
      const std::map<std::string, Stamp> before = std::exchange(stamps_, stamps);
      for (const auto& [path, stamp] : stamps) {
        const auto known = before.find(path);
        const bool changed =
            known == before.end() ? stamp.written > unchanged_until : stamp != known->second;
        if (changed) on_change_(path);
      }
    };
  });
}

void DiskWatcher::note(const std::string& path) {
  const auto known = stamps_.find(path);
  if (known != stamps_.end()) known->second = stamp_of(path);
}

DiskWatcher::Stamp DiskWatcher::stamp_of(const std::string& path) {
  std::error_code missing;
  return {std::filesystem::last_write_time(path, missing),
          std::filesystem::file_size(path, missing)};
}

}  // namespace shardlens::lsp
