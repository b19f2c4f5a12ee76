#pragma once

#include <map>
#include <optional>
#include <string>

#include "server/features/listing.h"
#include "server/lsp/generated_documents.h"
#include "server/lsp/sources.h"

namespace shardlens::lsp {

/// The generated documents whose lines lead to the user's code.
class Listings {
 public:
  explicit Listings(GeneratedDocuments& generated) : generated_(generated) {}

  /// Creates or changes one. `provenance` is of the text that its locations refer to.
  void set(const std::string& name, Listing lines, Provenance provenance = {});
  /// Where a line, counted from 0, leads now.
  [[nodiscard]] std::optional<Place> place(const Sources& sources, const std::string& name,
                                           int line) const;

 private:
  struct Entry {
    Listing lines;
    Provenance provenance;
  };

  GeneratedDocuments& generated_;
  std::map<std::string, Entry> entries_;
};

}  // namespace shardlens::lsp
