#include <map>
#include <string>
#include <tuple>

#include <nlohmann/json.hpp>

#include "server/analysis/graph/layers.h"
#include "server/cli/report/sections.h"
#include "server/trace/notation.h"

namespace shardlens::cli {
namespace {

/// The same for a module's path and for a pattern of it.
std::string without_indices(const std::string& path) {
  std::string text = graph::without_numbers(path);
  std::ranges::replace(text, '*', '#');
  return text;
}

auto row_key(const CollectiveSummary& call) {
  return std::tuple(call.location, call.kind, call.axis, call.phase, call.implicit, call.bytes,
                    call.agent, call.in_library ? without_indices(call.module) : "");
}

/// For each row of the steps, its calls in each module, by the module's own name.
auto calls_by_module(const Trace& trace) {
  std::map<decltype(row_key({})), std::map<std::string, int>> calls;
  const StepParts parts(trace);
  for (Id op = parts.begin; op < parts.end; ++op) {
    if (!trace.calls[trace.ops[op].call].collective || trace.ops[op].failed) continue;
    const CollectiveSummary call = summarize_collective(trace, op, parts);
    ++calls[row_key(call)][call.module];
  }
  return calls;
}

}  // namespace

nlohmann::json communication_data(const ShownRank& rank) {
  auto by_module = calls_by_module(rank.index.trace());
  nlohmann::json rows = nlohmann::json::array();
  Traffic outside;
  for (const CollectiveSummary& collective : rank.measures.collectives) {
    const Traffic traffic = traffic_of(collective, rank.target.configured.settings);
    if (!collective.is_in_step()) {
      outside += traffic;
      continue;
    }
    rows.push_back({{"phase", spell(collective.phase)},
                    {"axis", collective.axis},
                    {"ranks", collective.group_size},
                    {"kind", spell(collective.kind)},
                    {"implicit", collective.implicit},
                    {"module", collective.module},
                    {"modules", by_module[row_key(collective)]},
                    {"agent", collective.agent},
                    {"place", place_data(collective.location, rank.places)},
                    {"each", collective.bytes},
                    {"count", traffic.count},
                    {"moved", traffic.moved},
                    {"seconds", traffic.seconds}});
  }
  return {{"rows", rows}, {"outside", {{"count", outside.count}, {"moved", outside.moved}}}};
}

}  // namespace shardlens::cli
