#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "server/lsp/client.h"
#include "server/lsp/connection.h"

namespace shardlens::lsp {

/// Texts that the server makes for the client to open: virtual documents for a client that can
/// fetch them, else read-only files in a folder of the cache that goes with this object. A name is
/// a relative path made by `name_for`, and means the same to the next server.
class GeneratedDocuments {
 public:
  GeneratedDocuments(Connection& connection, const ClientCapabilities& client)
      : connection_(connection), client_(client) {}
  ~GeneratedDocuments();
  GeneratedDocuments(const GeneratedDocuments&) = delete;
  GeneratedDocuments& operator=(const GeneratedDocuments&) = delete;

  /// "KIND/TITLE", where the title keeps only characters that are harmless in a file name.
  static std::string name_for(const std::string& kind, const std::string& title);

  /// Creates or changes a document, and tells the client of a change. Throws RpcError.
  void set(const std::string& name, std::string text);
  /// Null when there is no such document.
  [[nodiscard]] const std::string* text(const std::string& name) const;

  [[nodiscard]] std::string uri_of(const std::string& name) const;
  /// Empty when `uri` is of another kind of document.
  [[nodiscard]] std::string name_of(const std::string& uri) const;

  /// Has the client open a document, or tells the user where it is. `selection` may be null.
  void show(const std::string& name, const Json& selection);

 private:
  void write_file(const std::string& name, const std::string& text);

  Connection& connection_;
  const ClientCapabilities& client_;
  std::map<std::string, std::string> texts_;
  std::filesystem::path folder_;  ///< Made for the first file.
};

}  // namespace shardlens::lsp
