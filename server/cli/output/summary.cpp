#include "server/cli/output/summary.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>
#include <tuple>

#include <fmt/format.h>

#include "server/analysis/estimate/estimate.h"
#include "server/analysis/rule.h"
#include "server/analysis/wording.h"
#include "server/cli/estimate/summary_lines.h"
#include "server/features/rank_costs.h"
#include "server/trace/notation.h"

namespace shardlens::cli {
namespace {

constexpr std::size_t kMaxTableRows = 24;

/// The mesh with most axes: the others are mostly its slices.
const Mesh* main_mesh(const Trace& trace) {
  const auto found = std::ranges::max_element(trace.meshes, {},
                                              [](const Mesh& mesh) { return mesh.shape.size(); });
  return found == trace.meshes.end() ? nullptr : &*found;
}

std::string spell_calls(const Traffic& total) {
  return total.count == 0 ? "no collectives"
                          : fmt::format("{} of {}", count_of(total.count, "collective"),
                                        spell_bytes(total.bytes));
}

/// The recorded rank whose live tensors are most, as far as a whole step tells.
int highest_rank(const TargetOutcome& target) {
  return target.analysis.estimate ? target.analysis.estimate->rank : 0;
}

MemoryUse highest_peak(const TargetOutcome& target) {
  const int rank = highest_rank(target);
  return rank == 0 ? target.analysis.memory.peak.use
                   : measure_memory(*target.capture.ranks.at(rank)).peak.use;
}

/// What a run did before it stopped inside a step is no figure for a step.
bool stopped_inside_a_step(const TargetOutcome& target) {
  return target.first_rank() != nullptr && !estimate::has_whole_step(*target.first_rank());
}

void describe_stages(const TargetOutcome& target, std::vector<std::string>& lines) {
  const RankMap map = map_ranks(target.capture);
  const std::vector<int> ranks = map.first_of_each_stage();
  if (ranks.size() < 2) return;
  std::vector<std::string> stages;
  std::set<std::int64_t> peaks;
  for (const int rank : ranks) {
    const Analysis own = measure_rank(*target.capture.ranks.at(rank), target.configured.settings);
    std::string name = map.describe_stages(rank);
    if (name.empty()) name = fmt::format("stage {}", stages.size());
    peaks.insert(own.memory.peak.use.total());
    stages.push_back(fmt::format("{} (rank {}): {}, peak memory {}", name, rank,
                                 spell_calls(own.cost.total),
                                 spell_bytes(own.memory.peak.use.total())));
  }
  // The ranks of a ring exchange messages too, but are all alike.
  if (peaks.size() > 1 || !map.describe_stages(ranks.front()).empty()) {
    lines.insert(lines.end(), stages.begin(), stages.end());
  }
}

}  // namespace

std::vector<int> recorded_ranks(const Capture& capture) {
  std::vector<int> ranks;
  for (const auto& [rank, trace] : capture.ranks) ranks.push_back(rank);
  return ranks;
}

std::string describe_run(const TargetOutcome& target) {
  std::string text = count_of(target.configured.target.world_size, "rank");
  const Trace* trace = target.first_rank();
  if (!trace && target.capture.validation) {
    return fmt::format("{}, torch {}", text, target.capture.validation->torch_version);
  }
  if (!trace) return text + ", not recorded";
  if (const Mesh* mesh = main_mesh(*trace)) text += " " + spell_mesh(*mesh);
  const std::vector<int> ranks = recorded_ranks(target.capture);
  return fmt::format("{}, torch {}, recorded rank{} {}", text, trace->torch_version,
                     ranks.size() == 1 ? "" : "s", spell_ranks(ranks));
}

std::string describe_cost(const TargetOutcome& target) {
  if (const Trace* trace = target.first_rank(); trace && trace->ops.empty()) {
    return trace->ending == Trace::Ending::kFinished
               ? "no tensor operation ran: is this the file that torchrun starts?"
               : "no tensor operation was recorded";
  }
  const Cost& cost = target.analysis.cost;
  return fmt::format("{} {}, peak memory {} on rank {}", spell_calls(cost.total),
                     stopped_inside_a_step(target) ? "until the run stopped"
                                                   : "in " + count_of(cost.steps, "step"),
                     spell_bytes(highest_peak(target).total()), highest_rank(target));
}

std::vector<std::string> describe_rest(const TargetOutcome& target, const Places* places) {
  std::vector<std::string> lines;
  if (!stopped_inside_a_step(target)) lines = spell_traffic_by_axis(target.analysis.cost);
  if (const MemoryUse peak = highest_peak(target); peak.parameters > 0) {
    lines.push_back("at the peak: " + spell_parts(peak));
  }
  describe_stages(target, lines);
  for (std::string& line : describe_estimate(target, places)) lines.push_back(std::move(line));
  lines.insert(lines.end(), target.remarks.begin(), target.remarks.end());
  if (target.validation) {
    const ValidationSummary& summary = target.validation->summary;
    lines.insert(lines.end(), summary.lines.begin(), summary.lines.end());
    lines.push_back(summary.headline);
  }
  return lines;
}

std::string describe_verdict(const Outcome& outcome) {
  std::map<Severity, int> counts;
  for (const Finding& finding : outcome.findings()) ++counts[finding.diagnostic.severity];
  std::vector<std::string> parts;
  for (const auto& [severity, count] : counts) parts.push_back(count_of(count, spell(severity)));
  const std::string found = fmt::format("{}", fmt::join(parts, ", "));
  const bool in_part = std::ranges::any_of(outcome.targets, [](const TargetOutcome& target) {
    return target.validation &&
           target.validation->summary.verdict == ValidationSummary::Verdict::kPartial;
  });
  if (outcome.complete()) {
    return (parts.empty() ? "No findings" : found) + (in_part ? "; validated only in part" : "");
  }
  const std::string incomplete = "Incomplete: shardlens could not check everything";
  return parts.empty() ? incomplete : fmt::format("{} ({} so far)", incomplete, found);
}

std::vector<std::string> describe_details(const Finding& finding, const Outcome& outcome,
                                          const Places& places) {
  const Diagnostic& diagnostic = finding.diagnostic;
  std::vector<std::string> lines;
  if (!diagnostic.label.empty()) lines.push_back(diagnostic.label);
  for (const RelatedLocation& related : diagnostic.related) {
    lines.push_back(fmt::format("{}: {}", places.spell(related.location), related.message));
  }
  for (const std::string& note : diagnostic.notes) lines.push_back("note: " + note);
  for (const std::string& help : diagnostic.help) lines.push_back("help: " + help);
  if (!diagnostic.url.empty()) lines.push_back("see: " + diagnostic.url);
  if (!diagnostic.ranks.empty()) lines.push_back("ranks: " + spell_ranks(diagnostic.ranks));
  if (outcome.targets.size() > 1 && !finding.targets.empty()) {
    lines.push_back(fmt::format("targets: {}", fmt::join(finding.targets, ", ")));
  }
  return lines;
}

CollectiveTable tabulate_collectives(const TargetOutcome& target, const Places& places) {
  using Time = std::tuple<bool, Phase, std::string_view>;
  using Key = std::tuple<Time, std::string, std::string, int, std::string, CollectiveKind, bool>;
  std::map<Key, Traffic> by_line;
  std::map<Location, std::set<std::string>> modules;
  for (const CollectiveSummary& each : target.analysis.collectives) {
    if (each.in_library && each.phase != Phase::kSetup) modules[each.location].insert(each.module);
  }
  for (const CollectiveSummary& each : target.analysis.collectives) {
    if (each.phase == Phase::kSetup) continue;
    const Time time{each.after_loop, each.phase, spell_time(each)};
    by_line[{time, each.axis, each.location.file, each.location.range.begin.line,
             each.in_library && modules[each.location].size() > 1 ? each.module : "", each.kind,
             each.implicit}] += {.count = each.count, .bytes = each.count * each.bytes};
  }
  CollectiveTable table{.alignment = "<<<>><"};
  if (by_line.empty()) return table;

  std::vector<std::pair<Key, Traffic>> shown(by_line.begin(), by_line.end());
  if (shown.size() > kMaxTableRows) {
    std::ranges::stable_sort(shown, std::greater{},
                             [](const auto& row) { return row.second.bytes; });
    table.left_out = fmt::format("and {}; `--format json` lists them all",
                                 count_of(std::ssize(shown) - kMaxTableRows, "smaller row"));
    shown.resize(kMaxTableRows);
    std::ranges::sort(shown, {}, [](const auto& row) { return row.first; });
  }
  table.rows.push_back({"phase", "axis", "collective", "calls", "total", "caused by"});
  for (const auto& [key, traffic] : shown) {
    const auto& [time, axis, file, line, module, kind, implicit] = key;
    table.rows.push_back(
        {std::string(std::get<std::string_view>(time)), axis,
         fmt::format("{}{}", spell(kind), implicit ? " (implicit)" : ""),
         fmt::to_string(traffic.count), spell_bytes(traffic.bytes),
         places.spell_line({file, {.begin = {line}}}) + (module.empty() ? "" : ", in " + module)});
  }
  return table;
}

}  // namespace shardlens::cli
