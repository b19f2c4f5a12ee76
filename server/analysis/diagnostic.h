#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "protocol/source_range.h"

namespace shardlens {

/// Ordered from worst to mildest.
enum class Severity : std::uint8_t { kError, kWarning, kNote };

struct RelatedLocation {
  Location location;
  std::string message;

  bool operator==(const RelatedLocation&) const = default;
};

/// Ranks that come to a halt in the same way. A call is its place and its words: "barrier on `tp`".
struct Lane {
  std::vector<int> ranks;
  std::vector<RelatedLocation> passed;  ///< The last few calls before it, in order.
  RelatedLocation stand;                ///< Without a file, what they do in place of a call.
  bool waits = true;

  bool operator==(const Lane&) const = default;
};

struct TextEdit {
  Location location;
  std::string replacement;

  bool operator==(const TextEdit&) const = default;
};

struct Fix {
  std::string title;
  std::vector<TextEdit> edits;

  bool operator==(const Fix&) const = default;
};

/// The one record of a finding, from which every output format is rendered. All text is plain:
/// it may hold anything that the user's code holds, and each renderer escapes it. Locations refer
/// to the text that ran.
struct Diagnostic {
  std::string rule;
  Severity severity = Severity::kWarning;
  std::string message;  ///< One line that works alone.
  Location location;
  std::string label;               ///< A few words to stand under the range; may be empty.
  std::vector<std::string> notes;  ///< Further facts.
  std::vector<std::string> help;   ///< Ways out.
  std::string url;
  std::vector<RelatedLocation> related;
  std::vector<Fix> fixes;
  std::vector<int> ranks;   ///< The ranks that showed it; empty when that does not matter.
  std::vector<Lane> lanes;  ///< Of a hang, by their first rank.

  bool operator==(const Diagnostic&) const = default;
};

}  // namespace shardlens
