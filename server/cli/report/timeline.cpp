#include <cmath>
#include <span>

#include <nlohmann/json.hpp>

#include "server/analysis/estimate/estimate.h"
#include "server/analysis/wording.h"
#include "server/cli/report/sections.h"
#include "server/features/timeline_lanes.h"
#include "server/trace/notation.h"

namespace shardlens::cli {
namespace {

/// Neighbouring spans of one phase are one bar, up to this share of the step.
constexpr double kWidestJoinedBar = 1.0 / 300;

/// A bar is named after its longest span.
nlohmann::json bars_data(const Trace& trace, std::span<const estimate::Span> spans, double step,
                         const Places& places) {
  const auto phase_of = [&](const estimate::Span& span) {
    return trace.contexts[trace.ops[span.op].context].phase;
  };
  const auto microseconds = [](double seconds) { return std::round(seconds * 1e6); };
  nlohmann::json bars = nlohmann::json::array();
  while (!spans.empty()) {
    const estimate::Span& first = spans.front();
    const estimate::Span* longest = &first;
    std::size_t count = 1;
    for (; count < spans.size() && phase_of(spans[count]) == phase_of(first) &&
           spans[count].end - first.start <= kWidestJoinedBar * step;
         ++count) {
      if (spans[count].end - spans[count].start > longest->end - longest->start) {
        longest = &spans[count];
      }
    }
    const Op& op = trace.ops[longest->op];
    const Call& call = trace.calls[op.call];
    const Location location = trace.location_of(op);
    bars.push_back(
        {microseconds(first.start), microseconds(spans[count - 1].end), spell(phase_of(first)),
         call.collective ? std::string(spell(call.collective->kind)) : operator_name(call),
         location.file.empty() ? "" : places.spell_line(location), count});
    spans = spans.subspan(count);
  }
  return bars;
}

}  // namespace

nlohmann::json timeline_data(const ShownRank& rank) {
  const Estimate* result = rank.target.analysis.estimate.get();
  if (result == nullptr) return nullptr;
  const Trace& trace = rank.index.trace();
  const RankEstimate& own = result->ranks.at(trace.rank);
  nlohmann::json lanes = nlohmann::json::array();
  for (const TimelineLane& lane : lanes_of(trace, own.timeline)) {
    lanes.push_back({{"name", lane.name},
                     {"bars", bars_data(trace, lane.spans, result->step_seconds, rank.places)}});
  }
  return {{"seconds", result->step_seconds}, {"exposed", own.exposed_seconds}, {"lanes", lanes}};
}

}  // namespace shardlens::cli
