#include "server/features/estimate_summary.h"

#include <utility>

#include <fmt/format.h>

#include "server/analysis/estimate/estimate.h"
#include "server/analysis/wording.h"
#include "server/features/graph/wording.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

std::string spell_throughput(const Estimate& estimate) {
  const bool has_tokens = estimate.batch.tokens > 0;
  return fmt::format(
      "{} {} a second on each GPU, with {:.0f} in a step",
      spell_rate(has_tokens ? estimate.tokens_per_second : estimate.samples_per_second),
      has_tokens ? "tokens" : "samples",
      has_tokens ? estimate.batch.tokens : estimate.batch.samples);
}

}  // namespace

EstimateSummary summarize_estimate(const Estimate& estimate,
                                   const std::function<std::string(const Location&)>& spell_line) {
  const auto at = [&](const std::string& text, const Location& location) {
    return ListingLine{location.file.empty() ? text : text + " at " + spell_line(location),
                       location};
  };
  EstimateSummary summary{
      .speed = fmt::format("estimate for {}: {}", estimate.hardware.name, spell_speed(estimate)),
      .fit = spell_fit(estimate),
      .caveats = estimate.caveats};
  if (!estimate.unknown_operators.empty()) {
    summary.caveats.insert(summary.caveats.begin(),
                           spell_unknown_operators(estimate.unknown_operators));
  }
  if (!estimate.out_of_memory.file.empty()) {
    summary.details.push_back(at("runs out of memory", estimate.out_of_memory));
  }
  if (estimate.batch.samples > 0) summary.details.push_back({spell_throughput(estimate)});

  const std::string of_rank = estimate.rank == 0 ? "" : fmt::format(" of rank {}", estimate.rank);
  EstimateSummary::List lines{"costliest lines" + of_rank};
  for (const auto& [location, seconds] : estimate.lines) {
    lines.entries.push_back(
        {fmt::format("{} ({})", spell_line(location), spell_seconds(seconds)), location});
  }
  EstimateSummary::List modules{fmt::format("the peak{} by module", of_rank)};
  for (const auto& [path, bytes] : estimate.modules) {
    modules.entries.push_back(
        {fmt::format("{} {}", path.empty() ? "(top level)" : path, spell_bytes(bytes))});
  }
  EstimateSummary::List tensors{"largest at the peak" + of_rank};
  for (const estimate::TensorGroup& group : estimate.tensors) {
    tensors.entries.push_back(
        at(fmt::format("{} in {} × {}", spell_bytes(group.bytes), group.count, group.type),
           group.location));
  }
  summary.lists = {std::move(lines), std::move(modules), std::move(tensors)};
  std::erase_if(summary.lists, [](const auto& list) { return list.entries.empty(); });
  return summary;
}

Listing list_estimate(const Estimate& estimate) {
  const EstimateSummary summary = summarize_estimate(estimate, graph_wording::spell_place);
  Listing lines = {{summary.speed}, {summary.fit}};
  lines.insert(lines.end(), summary.details.begin(), summary.details.end());
  for (const std::string& caveat : summary.caveats) lines.push_back({"# note: " + caveat});
  for (const auto& [title, entries] : summary.lists) {
    lines.insert(lines.end(), {{}, {title + ':'}});
    for (const auto& [text, location] : entries) lines.push_back({"  " + text, location});
  }
  return lines;
}

}  // namespace shardlens
