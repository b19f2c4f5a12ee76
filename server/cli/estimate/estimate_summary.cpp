#include "server/cli/estimate/estimate_summary.h"

#include <algorithm>
#include <span>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/analysis/estimate/estimate.h"
#include "server/analysis/wording.h"
#include "server/trace/notation.h"

namespace shardlens::cli {
namespace {

constexpr std::size_t kShownEntries = 3;

template <class Entry, class Spell>
void add_list(std::vector<std::string>& lines, std::string_view title,
              const std::vector<Entry>& entries, const Spell& spell_entry) {
  std::vector<std::string> parts;
  for (const Entry& entry : std::span(entries).first(std::min(entries.size(), kShownEntries))) {
    parts.push_back(spell_entry(entry));
  }
  if (!parts.empty()) lines.push_back(fmt::format("  {}: {}", title, fmt::join(parts, ", ")));
}

void add_details(const Estimate& result, const Places& places, std::vector<std::string>& lines) {
  const auto at = [&](const Location& location) {
    return location.file.empty() ? "" : " at " + places.spell_line(location);
  };
  if (!result.out_of_memory.file.empty()) {
    lines.push_back("  runs out of memory" + at(result.out_of_memory));
  }
  if (result.batch.samples > 0) {
    const bool has_tokens = result.batch.tokens > 0;
    lines.push_back(
        fmt::format("  {} {} a second on each GPU, with {:.0f} in a step",
                    spell_rate(has_tokens ? result.tokens_per_second : result.samples_per_second),
                    has_tokens ? "tokens" : "samples",
                    has_tokens ? result.batch.tokens : result.batch.samples));
  }
  add_list(lines, "costliest lines", result.lines, [&](const estimate::LineCost& line) {
    return fmt::format("{} ({})", places.spell_line(line.location), spell_seconds(line.seconds));
  });
  const std::string peak =
      result.rank == 0 ? "the peak" : fmt::format("the peak of rank {}", result.rank);
  add_list(lines, peak + " by module", result.modules, [](const estimate::ModuleMemory& module) {
    return fmt::format("{} {}", module.path.empty() ? "(top level)" : module.path,
                       spell_bytes(module.bytes));
  });
  add_list(lines, "largest at " + peak, result.tensors, [&](const estimate::TensorGroup& group) {
    return fmt::format("{} in {} × {}{}", spell_bytes(group.bytes), group.count, group.type,
                       at(group.location));
  });
}

}  // namespace

std::vector<std::string> describe_estimate(const TargetOutcome& target, const Places* places) {
  if (!target.analysis.estimate) return {};
  const Estimate& result = *target.analysis.estimate;
  const std::string indent = places != nullptr ? "  " : "";
  std::vector<std::string> lines = {
      fmt::format("estimate for {}: {}", result.hardware.name, spell_speed(result)),
      indent + spell_fit(result)};
  if (places != nullptr) add_details(result, *places, lines);
  if (!result.unknown_operators.empty()) {
    lines.push_back(indent + spell_unknown_operators(result.unknown_operators));
  }
  for (const std::string& caveat : result.caveats) lines.push_back(indent + caveat);
  return lines;
}

}  // namespace shardlens::cli
