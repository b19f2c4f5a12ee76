#include "server/lsp/listings.h"

#include <algorithm>
#include <utility>

namespace shardlens::lsp {

void Listings::set(const std::string& name, Listing lines, Provenance provenance) {
  std::string text;
  for (ListingLine& line : lines) {
    std::ranges::replace_if(line.text, [](unsigned char byte) { return byte < ' '; }, ' ');
    text += line.text + '\n';
  }
  generated_.set(name, std::move(text));
  entries_[name] = {std::move(lines), std::move(provenance)};
}

std::optional<Place> Listings::place(const Sources& sources, const std::string& name,
                                     int line) const {
  const auto found = entries_.find(name);
  if (found == entries_.end() || line < 0 || line >= std::ssize(found->second.lines)) {
    return std::nullopt;
  }
  return sources.place(found->second.provenance, found->second.lines[line].location);
}

}  // namespace shardlens::lsp
