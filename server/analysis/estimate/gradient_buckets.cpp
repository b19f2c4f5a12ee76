#include "server/analysis/estimate/gradient_buckets.h"

#include <vector>

namespace shardlens::estimate {
namespace {

constexpr std::int64_t kFirstBucketBytes = 1 << 20;
constexpr std::int64_t kBucketBytes = 25 << 20;

}  // namespace

std::map<Id, Bucket> later_buckets(const Step& step) {
  const Trace& trace = step.trace;
  std::map<Id, Bucket> buckets;
  std::map<Id, std::vector<std::pair<Id, std::int64_t>>> copies;  // By storage: the op, its bytes.
  for (Id op = step.first; op < step.end && step.is_first_step; ++op) {
    const Context& context = step.context_of(op);
    const Call& call = trace.calls[trace.ops[op].call];
    if (context.phase != Phase::kBackward || context.agent != "ddp" || call.writes.empty())
      continue;
    const Id written = trace.inputs(trace.ops[op])[call.writes.front()];
    auto& filled = copies[trace.values[written].storage];
    if (!call.collective) {
      filled.emplace_back(op, trace.type_of(written).bytes());
      continue;
    }
    std::int64_t rest = call.collective->bytes;
    std::int64_t gathered = 0;
    for (const auto& [copy, bytes] : filled) {
      gathered += bytes;
      if (gathered < (buckets.empty() ? kFirstBucketBytes : kBucketBytes) || gathered >= rest) {
        continue;
      }
      buckets[copy] = {op, gathered};
      rest -= gathered;
      gathered = 0;
    }
    buckets[op] = {op, rest};
    filled.clear();
  }
  return buckets;
}

}  // namespace shardlens::estimate
