#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/features/expression_index.h"

namespace shardlens {

/// The short form of a hover: what an assignment target or a parameter held, what a function
/// returned, and which collectives an expression causes itself.
struct InlayHint {
  /// The expression, or the target with its annotation, in the text that ran. The hint stands at
  /// its end, with a space before it.
  TextRange range;
  std::vector<TensorType> types;  ///< The different types that it held.
  /// For plain tensors that all derive from shards: "local of S(1)" for the shard, else "local".
  std::string origin;
  /// "all_gather on tp". Those of the backward pass are named only where there are no others.
  std::vector<std::string> collectives;
};

/// The hints of a whole file, in the order of the text; empty when the file did not run.
std::vector<InlayHint> inlay_hints(const ExpressionIndex& index, std::string_view path);

/// "bf16[1, 8192, 4096] S(1)". The label of a stale hint ends in a question mark.
std::string render_label(const InlayHint& hint, bool stale = false);

}  // namespace shardlens
