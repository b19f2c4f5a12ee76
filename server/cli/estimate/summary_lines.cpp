#include "server/cli/estimate/summary_lines.h"

#include <algorithm>
#include <span>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/features/estimate_summary.h"

namespace shardlens::cli {
namespace {

constexpr std::size_t kShownEntries = 3;

void add_details(const EstimateSummary& summary, std::vector<std::string>& lines) {
  for (const ListingLine& detail : summary.details) lines.push_back("  " + detail.text);
  for (const auto& [title, entries] : summary.lists) {
    std::vector<std::string> texts;
    for (const ListingLine& entry :
         std::span(entries).first(std::min(entries.size(), kShownEntries))) {
      texts.push_back(entry.text);
    }
    lines.push_back(fmt::format("  {}: {}", title, fmt::join(texts, ", ")));
  }
}

}  // namespace

std::vector<std::string> describe_estimate(const TargetOutcome& target, const Places* places) {
  if (!target.analysis.estimate) return {};
  const EstimateSummary summary =
      summarize_estimate(*target.analysis.estimate, [&](const Location& location) {
        return places != nullptr ? places->spell_line(location) : "";
      });
  const std::string indent = places != nullptr ? "  " : "";
  std::vector<std::string> lines = {summary.speed, indent + summary.fit};
  if (places != nullptr) add_details(summary, lines);
  for (const std::string& caveat : summary.caveats) lines.push_back(indent + caveat);
  return lines;
}

}  // namespace shardlens::cli
