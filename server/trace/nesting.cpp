#include "server/trace/nesting.h"

namespace shardlens {

bool is_implicit(const Trace& trace, const Op& op) {
  for (Id above = op.parent; above != kNone; above = trace.ops[above].parent) {
    if (trace.calls[trace.ops[above].call].kind != Call::Kind::kBoundary) {
      // Machinery that takes an op over, as ring attention does, was asked for.
      return trace.contexts[op.context].agent == trace.contexts[trace.ops[above].context].agent;
    }
  }
  return false;
}

Id outermost(const Trace& trace, Id op) {
  while (trace.ops[op].parent != kNone) {
    op = trace.ops[op].parent;
  }
  return op;
}

}  // namespace shardlens
