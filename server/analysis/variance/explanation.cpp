#include "server/analysis/variance/explanation.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/analysis/wording.h"

namespace shardlens {

std::string spell_reason(const Contradiction& contradiction) {
  using Source = variance::State::Source;
  const std::string& axis = contradiction.axis;
  switch (contradiction.state.source) {
    case Source::kPlacement:
    case Source::kScatter:
      return fmt::format("is sharded on `{}`", axis);
    case Source::kSlice:
      return fmt::format("is a different slice on each `{}` rank", axis);
    case Source::kRandom:
      return fmt::format("is drawn from a different random state on each `{}` rank", axis);
    case Source::kArgument:
      return fmt::format("is computed from a number that differs between `{}` ranks", axis);
    case Source::kData:
      return fmt::format("holds different data on each `{}` rank", axis);
  }
  return {};
}

std::string Repeated::axes() const {
  std::vector<std::string> names;
  for (const Contradiction* contradiction : all) {
    std::string name = fmt::format("`{}`", contradiction->axis);
    if (std::ranges::count(names, name) == 0) {
      names.push_back(std::move(name));
    }
  }
  return fmt::format("{}", fmt::join(names, " and "));
}

std::vector<Repeated> contradictions_of(const Evidence& evidence,
                                        std::initializer_list<Contradiction::Kind> kinds) {
  std::vector<Repeated> groups;
  std::map<std::pair<Location, Contradiction::Kind>, std::size_t> positions;
  for (const Contradiction& contradiction : evidence.variance().contradictions) {
    if (std::ranges::count(kinds, contradiction.kind) == 0) {
      continue;
    }
    const Location location = location_of_op(*contradiction.trace, contradiction.op);
    const auto [entry, fresh] =
        positions.try_emplace({location, contradiction.kind}, groups.size());
    if (fresh) {
      groups.push_back({location});
    }
    groups[entry->second].all.push_back(&contradiction);
  }
  return groups;
}

std::string spell_cause(const Contradiction& contradiction, const Sources& sources) {
  const std::string name = name_of(*contradiction.trace, sources, contradiction.state.witness, "");
  return name.empty() ? "a tensor that " + spell_reason(contradiction)
                      : fmt::format("{}, which {}", name, spell_reason(contradiction));
}

void relate_cause(Diagnostic& diagnostic, const Contradiction& contradiction) {
  relate(diagnostic, location_of_op(*contradiction.trace, contradiction.state.cause),
         "this " + spell_reason(contradiction));
}

Location location_of_op(const Trace& trace, Id op) {
  return op == kNone ? Location{} : trace.location_of(trace.ops[op]);
}

}  // namespace shardlens
