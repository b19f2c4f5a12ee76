#include <fmt/format.h>

#include "server/analysis/rule.h"
#include "server/cli/output/escape.h"
#include "server/cli/output/formats.h"
#include "server/cli/output/summary.h"

namespace shardlens::cli {

std::string render_concise(const Outcome& outcome, const Places& places, const Palette& palette) {
  std::string text;
  for (const auto& [diagnostic, targets] : outcome.findings()) {
    const Place place = places.place(diagnostic.location);
    // A CI runner reads a line that begins with `::` as a command.
    const bool begins_oddly = place.file.starts_with(':') || place.file.starts_with(' ');
    const auto heading = fmt::format("{}[{}]", spell(diagnostic.severity), diagnostic.rule);
    text +=
        fmt::format("{}{}:{}:{}: {}: {}", begins_oddly ? "./" : "",
                    palette(Ink::kBold, printable(place.file)), place.line, place.column,
                    palette(ink_of(diagnostic.severity), heading), printable(diagnostic.message));
    if (outcome.targets.size() > 1) {
      text += palette(Ink::kDim, printable(fmt::format(" ({})", fmt::join(targets, ", "))));
    }
    text += '\n';
  }
  for (const TargetOutcome& target : outcome.targets) {
    std::vector<std::string> parts = {describe_run(target)};
    if (target.first_rank()) parts.push_back(describe_cost(target));
    for (std::string& remark : describe_rest(target)) parts.push_back(std::move(remark));
    text += printable(fmt::format("target {}: {}", target.name, fmt::join(parts, "; "))) + '\n';
  }
  return text + describe_verdict(outcome) + '\n';
}

}  // namespace shardlens::cli
