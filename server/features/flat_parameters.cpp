#include "server/features/flat_parameters.h"

#include <algorithm>

namespace shardlens {

Interval FlatParameter::held_by(int position) const {
  const auto own = [&](std::int64_t in_unit) {
    return std::clamp<std::int64_t>(in_unit - offset, 0, type.elements());
  };
  return {own(shard * position), own(shard * (position + 1))};
}

std::int64_t FlatParameter::local_bytes(const Trace& trace) const {
  const std::vector<int>& ranks = trace.groups[group].ranks;
  const Interval held =
      held_by(static_cast<int>(std::ranges::find(ranks, trace.rank) - ranks.begin()));
  return (held.end - held.begin) * type.item_bytes;
}

std::vector<FlatParameter> flat_parameters(const Trace& trace) {
  std::vector<FlatParameter> parameters;
  for (const Fact& fact : trace.facts) {
    if (fact.kind != "flat_parameter") continue;
    const auto id_in = [&](const auto& table, const char* key) {
      return fact.index(key, table.size()).value_or(kNone);
    };
    const Id module = id_in(trace.modules, "module");
    const Id type = id_in(trace.types, "type");
    const Id group = id_in(trace.groups, "group");
    if (module == kNone || type == kNone || group == kNone) continue;
    parameters.push_back({.module = module,
                          .name = fact.text("name"),
                          .type = trace.types[type],
                          .group = group,
                          .unit = static_cast<int>(fact.number("unit")),
                          .offset = static_cast<std::int64_t>(fact.number("offset")),
                          .shard = static_cast<std::int64_t>(fact.number("shard"))});
  }
  return parameters;
}

}  // namespace shardlens
