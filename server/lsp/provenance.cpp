#include "server/lsp/provenance.h"

#include "server/syntax/fingerprint.h"

namespace shardlens::lsp {

void Provenance::add(const Trace& trace, const Provenance* earlier) {
  for (const SourceFile& source : trace.files) {
    if (files.contains(source.path)) continue;
    const RanFile* known = earlier != nullptr ? earlier->file(source.path) : nullptr;
    if (known != nullptr && known->document.text() == source.text) {
      files.emplace(source.path, *known);
    } else {
      const syntax::Document document(source.text);
      files.emplace(source.path, RanFile{document, syntax::fingerprint(document)});
    }
  }
}

const RanFile* Provenance::file(std::string_view path) const {
  const auto found = files.find(path);
  return found == files.end() ? nullptr : &found->second;
}

}  // namespace shardlens::lsp
