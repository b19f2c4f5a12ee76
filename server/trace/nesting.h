#pragma once

#include "server/trace/trace.h"

/// Questions about the ops that enclose an op.
namespace shardlens {

/// Whether a collective happens unasked: an op on DTensors encloses it, not boundaries alone.
bool is_implicit(const Trace& trace, const Op& op);

/// The op that the script itself called: `op`, or the outermost one that encloses it.
Id outermost(const Trace& trace, Id op);

}  // namespace shardlens
