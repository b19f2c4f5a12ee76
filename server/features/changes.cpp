#include "server/features/changes.h"

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/estimate/estimate.h"
#include "server/analysis/wording.h"
#include "server/features/graph/graph_view.h"
#include "server/features/graph/wording.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

constexpr double kLeastGrowth = 0.05;  ///< Percent. Less would be printed as none.

/// "2 MiB -> 3 MiB (+1 MiB)", or "2 MiB, as before".
std::string spell_resize(std::int64_t before, std::int64_t now) {
  if (before == now) return spell_bytes(now) + ", as before";
  return fmt::format("{} -> {} ({}{})", spell_bytes(before), spell_bytes(now),
                     now > before ? '+' : '-', spell_bytes(std::abs(now - before)));
}

std::string spell_changed_calls(char sign, const Increase& change, const std::string& size) {
  const CollectiveKey& key = change.key;
  return fmt::format("  {} {} {} {} on {}, {} each, by `{}`{}", sign, change.count,
                     spell(key.phase), spell(key.kind), key.axis, size, key.site.code,
                     key.module.empty() ? "" : " in " + key.module);
}

void list_collectives(const RunFigures& before, const RunFigures& now, Listing& lines) {
  const Difference gained = subtract(now.calls, before.calls);
  const Difference lost = subtract(before.calls, now.calls);
  if (gained.increases.empty() && lost.increases.empty()) {
    return lines.push_back({"collectives: as before"});
  }
  for (const auto& [axis, change] : gained.axes) {
    if (change.before == change.now) continue;
    lines.push_back(
        {fmt::format("collectives on {}: {} -> {} calls, moving {}", axis, change.before.count,
                     change.now.count, spell_resize(change.before.moved, change.now.moved))});
  }
  const auto add = [&](const std::string& text, const CollectiveKey& key) {
    const auto found = now.locations.find(key);
    const Location location = found == now.locations.end() ? Location{} : found->second;
    lines.push_back({location.file.empty()
                         ? text
                         : fmt::format("{}  # {}", text, graph_wording::spell_place(location)),
                     location});
  };
  for (const Increase& change : gained.increases) {
    const std::string size = spell_bytes(change.key.bytes);
    add(change.bytes_before
            ? spell_changed_calls('~', change, spell_bytes(*change.bytes_before) + " -> " + size)
            : spell_changed_calls('+', change, size),
        change.key);
  }
  for (const Increase& change : lost.increases) {
    const std::string size = spell_bytes(change.key.bytes);
    CollectiveKey remaining = change.key;
    remaining.bytes = change.bytes_before.value_or(remaining.bytes);
    add(change.bytes_before
            ? spell_changed_calls('~', change, size + " -> " + spell_bytes(remaining.bytes))
            : spell_changed_calls('-', change, size),
        remaining);
  }
}

void list_memory(const RunFigures& before, const RunFigures& now, Listing& lines) {
  lines.push_back(
      {"peak memory: " + spell_resize(before.peak.total(), now.peak.total()), now.peak_location});
  for (const MemoryPart part : kMemoryParts) {
    if (before.peak.*part == now.peak.*part) continue;
    lines.push_back(
        {fmt::format("  {}: {}", spell(part), spell_resize(before.peak.*part, now.peak.*part))});
  }
}

}  // namespace

RunFigures figures_of(const Trace& trace, const Analysis& analysis) {
  RunFigures figures{.calls = {.steps = analysis.cost.steps},
                     .peak = analysis.memory.peak.use,
                     .peak_location = analysis.memory.peak_location};
  if (trace.ending != Trace::Ending::kFinished) figures.cut_short = why_cut_short(trace).message;
  std::map<std::string_view, LineIndex> texts;
  for (const SourceFile& file : trace.files) texts.try_emplace(file.path, file.text);
  for (const CollectiveSummary& collective : analysis.collectives) {
    if (!collective.is_in_step()) continue;
    const Location& location = collective.location;
    const auto text = texts.find(location.file);
    const CollectiveKey key{
        .phase = collective.phase,
        .axis = collective.axis,
        .group_size = collective.group_size,
        .kind = collective.kind,
        .site = {location.file, text == texts.end() ? "" : code_at(text->second, location.range)},
        .module = collective.module,
        .bytes = collective.bytes};
    figures.calls.collectives[key] += collective.count;
    figures.locations[key] = location;
  }
  return figures;
}

Listing list_changes(const RunFigures& before, const RunFigures& now) {
  // A run that stopped early lacks collectives, which would pass for an improvement.
  if (!now.cut_short.empty()) return {{"not compared: " + now.cut_short}};
  if (!before.cut_short.empty()) return {{"not compared: in the commit, " + before.cut_short}};
  if (before.calls.steps != now.calls.steps) {
    return {{fmt::format("not compared: the commit ran {}, and this code {}",
                         count_of(before.calls.steps, "step"), now.calls.steps)}};
  }
  Listing lines;
  list_collectives(before, now, lines);
  list_memory(before, now, lines);
  return lines;
}

Listing list_estimate_changes(const Estimate* before, const Estimate* now) {
  if (before == nullptr || now == nullptr || !(before->step_seconds > 0)) return {};
  const double growth = 100 * ((now->step_seconds / before->step_seconds) - 1);
  const std::string time = spell_seconds(now->step_seconds);
  const bool fits = now->reservation().fits;
  const char* verdict = fits == before->reservation().fits ? (fits ? "" : "; still does not fit")
                        : fits                             ? "; now fits"
                                                           : "; no longer fits";
  return {{fmt::format("estimated step on {}: {}", now->hardware.name,
                       std::abs(growth) < kLeastGrowth
                           ? time + ", as before"
                           : fmt::format("{} -> {} ({:+.1f}%)", spell_seconds(before->step_seconds),
                                         time, growth))},
          {fmt::format("estimated reserved memory: {}{}",
                       spell_resize(before->reservation().reserved, now->reservation().reserved),
                       verdict),
           now->out_of_memory}};
}

}  // namespace shardlens
