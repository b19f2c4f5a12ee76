#pragma once

#include <cstdint>

#include "server/syntax/document.h"

namespace shardlens::syntax {

/// Equal for texts that differ only in comments and in white space that means nothing to Python.
/// Comments with `shardlens:` in them do count, and in a text with syntax errors everything does.
/// It is the same in every run of the program.
std::uint64_t fingerprint(const Document& document);

/// The same for the part of `node` that lies in `range`, and also blind to what else a formatter
/// changes: the kind of quotes, trailing commas and needless parentheses.
std::uint64_t loose_fingerprint(const Node& node, const TextRange& range);

}  // namespace shardlens::syntax
