#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "server/lsp/source_text.h"

namespace shardlens::lsp {

struct OpenDocument {
  std::string uri;  ///< As the client spells it.
  std::int64_t version = 0;
  std::shared_ptr<const SourceText> text;
};

/// A range of a file as the client now sees it.
struct Place {
  std::string path;
  PositionRange range;
  bool edited = false;  ///< The statement there is not the one that ran.
};

/// The user's files as they are now: the editor's buffers, else what is on disk. Paths are
/// resolved ones. Use it on the main loop.
class Sources {
 public:
  PositionEncoding encoding = PositionEncoding::kUtf16;

  /// None when `uri` names no local file.
  [[nodiscard]] std::optional<std::string> path_of(const std::string& uri) const;
  /// Spelled as the client would: as its open document, or below one of its folders.
  [[nodiscard]] std::string uri_of(const std::string& path) const;
  /// Notes that the client knows a folder by this path, which may pass through symbolic links.
  void add_folder_spelling(const std::string& spelled);

  void set_document(const std::string& path, OpenDocument document);
  void close_document(const std::string& path);
  /// Null when the file is not open.
  [[nodiscard]] const OpenDocument* document(const std::string& path) const;
  [[nodiscard]] const std::map<std::string, OpenDocument>& documents() const { return open_; }

  /// Empty for a file that cannot be read.
  [[nodiscard]] std::shared_ptr<const SourceText> text(const std::string& path) const;
  void changed_on_disk(const std::string& path);
  /// Whether the file was ever changed or closed while the server ran.
  [[nodiscard]] bool has_changed_on_disk(const std::string& path) const {
    return changed_.contains(path);
  }

  /// Where `location`, of the text in `provenance`, is now; none when it is gone or has no file.
  [[nodiscard]] std::optional<Place> place(const Provenance& provenance,
                                           const Location& location) const;

 private:
  std::map<std::string, OpenDocument> open_;
  std::map<std::string, std::string> folder_spellings_;
  std::set<std::string> changed_;
  mutable std::map<std::string, std::shared_ptr<const SourceText>> on_disk_;
};

}  // namespace shardlens::lsp
