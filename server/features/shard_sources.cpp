#include "server/features/shard_sources.h"

#include <algorithm>
#include <utility>

namespace shardlens {
namespace {

bool is_same_view(const Value& one, const Value& other) {
  return one.type == other.type && one.storage == other.storage && one.offset == other.offset;
}

}  // namespace

bool is_replicated(const TensorType& type) {
  return std::ranges::all_of(type.placements, [](const Placement& placement) {
    return placement.kind == Placement::Kind::kReplicate;
  });
}

ShardSources::ShardSources(const Trace& trace) : trace_(trace), sources_(trace.values.size()) {}

ShardSource ShardSources::at(Id value, Id before) {
  while (followed_ < before && std::cmp_less(followed_, trace_.ops.size()))
    follow(trace_.ops[followed_++]);
  return sources_[value];
}

void ShardSources::follow_dtensor_op(const Op& op) {
  const auto inputs = trace_.inputs(op);
  const bool unwraps = trace_.calls[op.call].name == "dtensor.to_local" && !inputs.empty() &&
                       trace_.type_of(inputs[0]).is_dtensor();
  const Id frame = trace_.contexts[op.context].frame;
  for (const Id output : trace_.outputs(op)) {
    const Id local = trace_.values[output].local;
    if (unwraps) {
      sources_[output] = {inputs[0], frame == kNone ? kNone : trace_.frames[frame].range, true};
    } else if (local != kNone && trace_.values[local].before >= followed_) {
      // Made inside this op, so that only `_local_tensor` and its like can reach it.
      sources_[local] = {output, kNone, true};
    }
  }
}

void ShardSources::follow(const Op& op) {
  if (op.compound) return follow_dtensor_op(op);
  if (op.parent != kNone) return;
  const Call& call = trace_.calls[op.call];
  const auto inputs = trace_.inputs(op);
  const ShardSource source = inherited(op);
  for (const Id output : trace_.outputs(op)) {
    const bool unchanged = !inputs.empty() && call.writes.empty() &&
                           is_same_view(trace_.values[inputs[0]], trace_.values[output]);
    sources_[output] = unchanged ? sources_[inputs[0]] : source;
  }
  for (const int written : call.writes) sources_[inputs[written]] = source;
}

/// Of several sources, one that differs between ranks says the most about the result.
ShardSource ShardSources::inherited(const Op& op) const {
  const Call::Kind kind = trace_.calls[op.call].kind;
  if (kind == Call::Kind::kCollective || kind == Call::Kind::kFactory ||
      !trace_.contexts[op.context].agent.empty()) {
    return {};
  }
  ShardSource found;
  for (const Id input : trace_.inputs(op)) {
    const auto& [dtensor, range, is_shard] = sources_[input];
    if (dtensor == kNone) continue;
    if (!is_replicated(trace_.type_of(dtensor))) return {dtensor, range};
    if (found.dtensor == kNone) found = {dtensor, range};
  }
  return found;
}

}  // namespace shardlens
