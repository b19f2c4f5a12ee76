#include "server/cli/baseline/comparison.h"

#include <algorithm>
#include <span>

#include <fmt/format.h>

#include "server/analysis/wording.h"
#include "server/cli/output/escape.h"
#include "server/features/difference.h"
#include "server/trace/notation.h"

namespace shardlens::cli {
namespace {

constexpr std::string_view kGraphBreak = "graph-break";

Site site_of(const Location& location, const Places& places) {
  const std::string code = code_at(places.lines(location.file), location.range);
  // An installed package lies elsewhere on each machine.
  const std::filesystem::path file = places.path(location.file);
  return {printable((file.is_absolute() ? file.filename() : file).string()), printable(code)};
}

CollectiveKey key_of(const CollectiveSummary& collective, const Places& places) {
  return {.phase = collective.phase,
          .axis = printable(collective.axis),
          .group_size = collective.group_size,
          .kind = collective.kind,
          .site = site_of(collective.location, places),
          .module = printable(collective.module),
          .bytes = collective.bytes};
}

std::string spell_calls(const CollectiveKey& key, std::int64_t count, std::string_view adjective) {
  return fmt::format("{} {}{} {}{} of {}{} on `{}`", count, adjective, spell(key.phase),
                     spell(key.kind), count == 1 ? "" : "s", spell_bytes(key.bytes),
                     count == 1 ? "" : " each", key.axis);
}

std::string spell_change(const Traffic& before, const Traffic& now) {
  std::string text = fmt::format("{} moving {}, against {} moving {}", count_of(now.count, "call"),
                                 spell_bytes(now.moved), before.count, spell_bytes(before.moved));
  if (before.moved == 0 || before.moved == now.moved) return text;
  const double ratio = static_cast<double>(now.moved) / static_cast<double>(before.moved);
  return fmt::format("{} ({:+.1f}%)", text, 100 * (ratio - 1));
}

Diagnostic regression(const Increase& increase, const Location& location,
                      const Difference& difference) {
  const CollectiveKey& key = increase.key;
  Diagnostic diagnostic{.rule = "communication-regression", .severity = Severity::kError};
  diagnostic.location = location;
  diagnostic.message =
      increase.bytes_before
          ? fmt::format("{}, up from {} in the baseline", spell_calls(key, increase.count, ""),
                        spell_bytes(*increase.bytes_before))
          : fmt::format("{}, not in the baseline", spell_calls(key, increase.count, "new "));
  diagnostic.label = fmt::format(
      "adds {}{}", spell_bytes(increase.count * (key.bytes - increase.bytes_before.value_or(0))),
      key.module.empty() ? "" : fmt::format(" in `{}`", key.module));
  const AxisChange& axis = difference.axes.at(key.axis);
  diagnostic.notes = {
      fmt::format("`{}` now has {}", key.axis, spell_change(axis.before, axis.now))};
  diagnostic.help = {"if the traffic is intended, record it with --update-baseline"};
  return diagnostic;
}

void report_traffic(TargetOutcome& target, std::span<const CollectiveSummary> collectives,
                    const Difference& difference, const Places& places) {
  // Of equal expressions on several lines, the last is blamed: the baseline knows no line.
  std::map<CollectiveKey, Location> locations;
  for (const CollectiveSummary& collective : collectives) {
    locations[key_of(collective, places)] = collective.location;
  }
  for (const Increase& increase : difference.increases) {
    if (!difference.axes.at(increase.key.axis).is_worse()) continue;
    add_diagnostic(target.analysis.diagnostics,
                   regression(increase, locations.at(increase.key), difference),
                   target.configured.settings);
  }
}

/// Returns how many graph breaks are new.
int accept_known_breaks(TargetOutcome& target, std::map<Site, std::int64_t> known,
                        const Places& places) {
  int added = 0;
  for (Diagnostic& diagnostic : target.analysis.diagnostics) {
    if (diagnostic.rule != kGraphBreak) continue;
    if (known[site_of(diagnostic.location, places)]-- > 0) {
      diagnostic.severity = Severity::kNote;
      diagnostic.notes.emplace_back("the baseline accepts this graph break");
    } else {
      diagnostic.notes.emplace_back("this graph break is not in the baseline");
      ++added;
    }
  }
  std::ranges::stable_sort(target.analysis.diagnostics, {}, &Diagnostic::severity);
  return added;
}

TargetBaseline snapshot_of(const TargetOutcome& target,
                           std::span<const CollectiveSummary> collectives, const Places& places) {
  const Analysis& analysis = target.analysis;
  TargetBaseline baseline{analysis.cost.steps, analysis.memory.peak.use.total()};
  for (const CollectiveSummary& collective : collectives) {
    if (collective.phase == Phase::kSetup) continue;
    baseline.collectives[key_of(collective, places)] += collective.count;
  }
  for (const Diagnostic& diagnostic : analysis.diagnostics) {
    if (diagnostic.rule == kGraphBreak)
      ++baseline.graph_breaks[site_of(diagnostic.location, places)];
  }
  return baseline;
}

}  // namespace

TargetBaseline snapshot(const TargetOutcome& target, const Places& places) {
  return snapshot_of(target, target.analysis.collectives, places);
}

void compare_with_baseline(TargetOutcome& target, const TargetBaseline& baseline,
                           const Places& places) {
  const std::vector<CollectiveSummary> collectives =
      baseline.of_first_iteration ? summarize_first_iteration(*target.first_rank())
                                  : target.analysis.collectives;
  const TargetBaseline now = snapshot_of(target, collectives, places);
  const Difference difference = subtract(now, baseline);
  report_traffic(target, collectives, difference, places);

  std::vector<std::string> changes;
  for (const auto& [name, axis] : difference.axes) {
    if (axis.before.count == axis.now.count && axis.before.moved == axis.now.moved) continue;
    changes.push_back(fmt::format("`{}` has {}", name, spell_change(axis.before, axis.now)));
  }
  if (changes.empty()) changes.emplace_back("the same traffic");
  if (const int added = accept_known_breaks(target, baseline.graph_breaks, places); added > 0) {
    changes.push_back(count_of(added, "new graph break"));
  }
  if (const std::int64_t growth = now.peak_memory - baseline.peak_memory; growth != 0) {
    changes.push_back(fmt::format("peak memory is {} {}", spell_bytes(std::abs(growth)),
                                  growth > 0 ? "higher" : "lower"));
  }
  for (const std::string& change : changes) target.remarks.push_back("baseline: " + change);
}

}  // namespace shardlens::cli
