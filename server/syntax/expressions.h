#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "server/syntax/document.h"

namespace shardlens::syntax {

/// What someone who points at `point` may mean, the most literal first: on `norm` in
/// `self.norm(x)` the attribute, then the call; on a bracket or an operator, the expression that it
/// belongs to. Empty on white space, comments and keywords. The ranges are those of Python's `ast`.
std::vector<Node> expressions_at(const Document& document, Point point);

/// `node` without the parentheses around it.
Node without_parentheses(Node node);

/// A place that receives a value.
struct Binding {
  enum class Kind : std::uint8_t {
    kAssignment,  ///< `=`, `:=`, or `with ... as`.
    kAugmented,   ///< `+=` and its like.
    kLoop,        ///< `for`, also in a comprehension.
    kParameter,
  };

  Kind kind = Kind::kAssignment;
  std::string text;  ///< "x", "self.weight", "cache[0]".
  TextRange range;
  Point annotation_end;  ///< After `x: Tensor`; the end of `range` when there is no annotation.
  TextRange value;  ///< The right side of `=` or `:=`, if the target takes all of it; else empty.
};

/// All assignment targets and parameters, in the order of the text. Tuples are taken apart.
std::vector<Binding> bindings(const Document& document);

/// The simple statement, or the header of a compound one (`if x:`), that holds `point`, over all of
/// its lines. The range is empty when there is none.
TextRange statement_at(const Document& document, Point point);

struct Comment {
  TextRange range;
  std::string text;    ///< From the `#` on.
  bool alone = false;  ///< No code precedes it on its line.
};

std::vector<Comment> comments(const Document& document);

}  // namespace shardlens::syntax
