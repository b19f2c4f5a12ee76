#pragma once

#include <functional>
#include <string>
#include <vector>

#include "server/features/listing.h"

namespace shardlens {

struct Estimate;

/// An estimate in words. All of it is plain text, not yet escaped.
struct EstimateSummary {
  struct List {
    std::string title;
    Listing entries;  ///< The largest first; never none.
  };

  std::string speed;  ///< It names the hardware, and says that this is an estimate.
  std::string fit;
  Listing details;
  std::vector<List> lists;
  std::vector<std::string> caveats;
};

/// `spell_line` gives "train.py:18" for a location with a file.
EstimateSummary summarize_estimate(const Estimate& estimate,
                                   const std::function<std::string(const Location&)>& spell_line);

/// All of the summary, with a line for each entry.
Listing list_estimate(const Estimate& estimate);

}  // namespace shardlens
