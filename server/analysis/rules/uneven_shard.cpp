#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/uneven.h"
#include "server/analysis/wording.h"
#include "server/trace/notation.h"

namespace shardlens::rules {
namespace {

Diagnostic report(const Trace& trace, Id value, const UnevenSplit& split, const Sources& sources) {
  const std::int64_t chunk = (split.size + split.ranks - 1) / split.ranks;
  std::string label;
  for (auto each = split.shards.rbegin(); each != split.shards.rend(); ++each) {
    const auto& [size, count] = *each;
    label += label.empty() ? count_of(count, "shard") : fmt::format(", {}", count);
    label += size > 0 ? fmt::format(" of size {}", size) : " empty";
  }
  // A library may build a DTensor with no op, as FSDP does; the op before it is on the same line.
  const Id producer = trace.values[value].producer;
  const Id op = producer != kNone ? producer : trace.values[value].before - 1;
  return {.severity = Severity::kNote,
          .message = fmt::format(
              "dimension {} of {} has size {}, which does not divide over {}={}", split.dim,
              name_of(trace, sources, value, "a DTensor " + spell_shape(trace.type_of(value))),
              split.size, split.axis, split.ranks),
          .location = op < 0 ? Location{} : trace.location_of(trace.ops[op]),
          .label = label,
          .help = {fmt::format("a size of {} would divide", chunk * split.ranks)}};
}

void find_uneven_shard(const Evidence& evidence, Findings& findings) {
  if (evidence.ranks().empty()) {
    return;
  }
  const Trace& trace = *evidence.ranks().front();
  std::vector<bool> seen(trace.types.size());
  // Whatever is computed from an uneven shard is uneven too: only the first of a size is news.
  std::set<std::pair<std::int64_t, std::string>> reported;
  for (Id value = 0; value < std::ssize(trace.values); ++value) {
    const Id type = trace.values[value].type;
    if (seen[type]) {
      continue;
    }
    seen[type] = true;
    const auto split = uneven_split(trace, trace.types[type]);
    if (split && reported.emplace(split->size, split->axis).second) {
      findings.push_back(report(trace, value, *split, evidence.sources()));
    }
  }
}

}  // namespace

const Rule kUnevenShard{
    .name = "uneven-shard",
    .severity = Severity::kNote,
    .summary = "a dimension that does not divide; padding or empty shards",
    .explanation = R"(DTensor gives the first ranks `ceil(size / ranks)` items each, and the last
ones fewer or none. Collectives pad the shards, and `DTensor.from_local` infers a wrong global
shape unless it is told the right one.)",
    .bad = R"py(
x = distribute_tensor(torch.randn(5, 8), mesh, [Shard(0)]).sin()
)py",
    .good = R"py(
x = distribute_tensor(torch.randn(6, 8), mesh, [Shard(0)]).sin()
)py",
    .check = find_uneven_shard,
};

}  // namespace shardlens::rules
