#pragma once

#include <string>
#include <vector>

#include "protocol/source_range.h"

namespace shardlens {

/// A line of a short text for a terminal or an editor, which leads to the user's code.
struct ListingLine {
  std::string text;   ///< Plain, and not yet escaped.
  Location location;  ///< No file when it leads nowhere.
};

using Listing = std::vector<ListingLine>;

}  // namespace shardlens
