#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "server/syntax/document.h"
#include "server/trace/trace.h"

namespace shardlens::lsp {

/// A file's text as it ran.
struct RanFile {
  syntax::Document document;
  std::uint64_t fingerprint = 0;
};

/// Which state of the sources a result describes.
struct Provenance {
  std::uint64_t generation = 0;
  std::map<std::string, RanFile, std::less<>> files;

  /// Adds the files of `trace`. Those that `earlier` has with the same text are not parsed again.
  void add(const Trace& trace, const Provenance* earlier);
  /// Null when the file did not run.
  [[nodiscard]] const RanFile* file(std::string_view path) const;
};

}  // namespace shardlens::lsp
