#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "protocol/line_index.h"
#include "protocol/source_range.h"
#include "server/cli/outcome.h"

namespace shardlens::cli {

/// A location as people and reports count: from 1, in characters, with the end left out. A file as
/// a whole is its first place.
struct Place {
  std::string file;  ///< Relative to the base folder when it lies inside, else absolute.
  int line = 1;
  int column = 1;
  int end_line = 1;
  int end_column = 1;
};

/// Turns locations into places, by the text that ran. The outcome's traces must outlive it.
class Places {
 public:
  Places(const Outcome& outcome, std::filesystem::path base);

  [[nodiscard]] Place place(const Location& location) const;
  [[nodiscard]] std::string path(const std::string& file) const;
  /// "train.py:18:14", not yet escaped; only the path for a whole file.
  [[nodiscard]] std::string spell(const Location& location) const;
  /// "train.py:18".
  [[nodiscard]] std::string spell_line(const Location& location) const;
  /// A file that did not run, such as the configuration, is read; one that cannot be is empty.
  [[nodiscard]] const LineIndex& lines(const std::string& file) const;

  [[nodiscard]] const std::filesystem::path& base() const { return base_; }

 private:
  /// For people: it may start with "..".
  [[nodiscard]] std::string shortest_path(const std::string& file) const;

  std::filesystem::path base_;
  mutable std::map<std::string, std::string> texts_read_;
  mutable std::map<std::string, LineIndex> lines_;
};

/// The folder from which GitHub counts paths: the root of the checkout around `folder`, else
/// `folder` itself.
std::filesystem::path repository_root(const std::filesystem::path& folder);

}  // namespace shardlens::cli
