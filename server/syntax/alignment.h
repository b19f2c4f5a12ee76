#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "server/syntax/document.h"

namespace shardlens::syntax {

/// A word, a punctuation mark or a comment. Each line is cut up by itself, without the parser, so
/// that an open quote or bracket cannot change the tokens of other lines.
struct AlignedToken {
  enum class Kind : std::uint8_t { kWord, kMark, kComment };

  TextRange range;
  Kind kind = Kind::kWord;
  std::uint64_t key = 0;
  int partner = -1;   ///< Its position among the other text's tokens, if it is there.
  bool stale = true;  ///< Its statement is not in the other text as it is here.
};

/// The tokens of both texts, each in order. Statements are paired first, then the tokens inside
/// each pair, and last the tokens of the edited stretches in between.
std::pair<std::vector<AlignedToken>, std::vector<AlignedToken>> align(const Document& left,
                                                                      const Document& right);

}  // namespace shardlens::syntax
