#include <map>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/analysis/estimate/estimate.h"
#include "server/analysis/wording.h"
#include "server/cli/compare/formats.h"
#include "server/cli/output/escape.h"
#include "server/trace/notation.h"

namespace shardlens::cli {
namespace {

std::vector<std::string> cells_of(const ComparedRun& run, SpeedUnit unit) {
  std::vector<std::string> cells;
  for (const auto& [name, value] : run.values) cells.push_back(printable(value));
  cells.push_back(fmt::to_string(run.world_size));
  if (const auto& figures = run.figures) {
    cells.insert(cells.end(),
                 {spell_rate(speed_of(run, unit)), spell_seconds(figures->step_seconds),
                  fmt::format("{:.0f}%", 100 * figures->mfu),
                  spell_seconds(figures->exposed_seconds), spell_bytes(figures->reserved)});
  } else {
    cells.insert(cells.end(), 5, "-");
  }
  cells.push_back(run.fits() ? "fits" : printable(run.reason));
  return cells;
}

/// Each once, with the number of runs that it holds for.
std::string render_caveats(const std::vector<ComparedRun>& runs) {
  std::map<std::string, int> counts;
  for (const ComparedRun& run : runs) {
    if (!run.figures) continue;
    for (const std::string& caveat : run.figures->caveats) ++counts[caveat];
    for (const std::string& name : run.figures->unknown_operators) {
      ++counts[spell_unknown_operators({name})];
    }
  }
  std::string text;
  for (const auto& [caveat, count] : counts) {
    text += fmt::format("note: {} ({})\n", printable(caveat), count_of(count, "run"));
  }
  return text;
}

}  // namespace

std::string render_ranking(const std::vector<ComparedRun>& runs, const std::string& gpu,
                           const Palette& palette) {
  const SpeedUnit unit = speed_unit(runs);
  std::vector<std::vector<std::string>> rows(1);
  for (const auto& [name, value] : runs.front().values) rows.front().push_back(name);
  const std::string alignment = std::string(rows.front().size(), '<') + ">>>>>><";
  rows.front().insert(rows.front().end(), {"ranks", fmt::format("{}/s/GPU", spell(unit)), "step",
                                           "MFU", "exposed", "reserved", "result"});
  for (const ComparedRun& run : runs) rows.push_back(cells_of(run, unit));
  std::vector<std::string> lines = align_columns(rows, alignment);
  lines.front() = palette(Ink::kDim, lines.front());

  const ComparedRun& best = runs.front();
  const std::string verdict =
      best.fits() ? palette(Ink::kGreen,
                            "Best: " + printable(spell_combination(best.values, best.world_size)))
                  : palette(Ink::kRed, best.figures ? "No combination fits" : "No combination ran");
  return fmt::format("Estimates for {}, best first:\n  {}\n{}\n{}\n", printable(gpu),
                     fmt::join(lines, "\n  "), render_caveats(runs), verdict);
}

}  // namespace shardlens::cli
