#include <algorithm>
#include <cstdint>
#include <map>

#include <fmt/format.h>

#include "server/analysis/rule.h"
#include "server/analysis/wording.h"
#include "server/cli/output/escape.h"
#include "server/cli/output/excerpt.h"
#include "server/cli/output/formats.h"
#include "server/cli/output/summary.h"

namespace shardlens::cli {
namespace {

/// Writes one finding, or one failure.
class FindingWriter {
 public:
  FindingWriter(const Diagnostic& diagnostic, const Places& places, const Palette& palette)
      : diagnostic_(diagnostic), places_(places), palette_(palette) {
    int last_line = std::max(diagnostic.location.range.begin, diagnostic.location.range.end).line;
    for (const RelatedLocation& related : diagnostic.related) {
      last_line = std::max(last_line, related.location.range.end.line);
    }
    gutter_ = static_cast<int>(fmt::formatted_size("{}", last_line));
  }

  std::string write(std::string_view heading, std::span<const std::string> targets) && {
    const Ink ink = ink_of(diagnostic_.severity);
    const std::string_view message = diagnostic_.message;
    const std::size_t first_end = std::min(message.find('\n'), message.size());
    text_ = fmt::format("{}: {}\n", palette_(ink, heading),
                        palette_(Ink::kBold, printable(message.substr(0, first_end))));
    continued(message.substr(first_end), 0);
    excerpt("-->", diagnostic_.location, {.label = diagnostic_.label, .ink = ink});
    for (const RelatedLocation& related : diagnostic_.related) {
      excerpt(":::", related.location, {.label = related.message, .mark = '-', .ink = Ink::kBlue});
    }
    for (const std::string& note : diagnostic_.notes) footnote("note", note);
    for (const std::string& help : diagnostic_.help) footnote("help", help);
    footnote("see", diagnostic_.url);
    footnote("ranks", spell_ranks(diagnostic_.ranks));
    footnote("targets", fmt::format("{}", fmt::join(targets, ", ")));
    return std::move(text_);
  }

 private:
  void line(std::string_view margin, std::string_view rest) {
    text_ += fmt::format("{:{}}{}{}\n", "", gutter_, palette_(Ink::kBlue, margin), rest);
  }

  void excerpt(std::string_view arrow, const Location& location, Underline underline) {
    if (!location.file.empty()) line(arrow, " " + printable(places_.spell(location)));
    const LineIndex& lines = places_.lines(location.file);
    if (lines.line(location.range.begin.line).empty()) {
      footnote("note", underline.label);
      return;
    }
    underline.range = location.range;
    line(" |", "");
    text_ += render_excerpt(lines, underline, gutter_, palette_);
  }

  void footnote(std::string_view kind, std::string_view note) {
    if (note.empty()) return;
    const std::size_t first_end = std::min(note.find('\n'), note.size());
    line(" =",
         fmt::format(" {}: {}", palette_(Ink::kBold, kind), printable(note.substr(0, first_end))));
    continued(note.substr(first_end), kind.size() + 2);
  }

  /// The lines that follow the line feeds of `rest`. The bar keeps a CI runner from reading one of
  /// them as a command.
  void continued(std::string_view rest, std::size_t indent) {
    while (rest.size() > 1) {
      const std::size_t end = std::min(rest.find('\n', 1), rest.size());
      line(" |", fmt::format(" {:{}}{}", "", indent, printable_lines(rest.substr(1, end - 1))));
      rest.remove_prefix(end);
    }
  }

  const Diagnostic& diagnostic_;
  const Places& places_;
  const Palette& palette_;
  int gutter_ = 1;
  std::string text_;
};

std::span<const std::string> targets_to_name(const Finding& finding, const Outcome& outcome) {
  return outcome.targets.size() > 1 ? finding.targets : std::span<const std::string>();
}

std::string render_target(const TargetOutcome& target, const Places& places,
                          const Palette& palette) {
  std::string text = fmt::format("target {}: {}\n", palette(Ink::kBold, printable(target.name)),
                                 printable(describe_run(target)));
  if (!target.first_rank() && !target.capture.validation) return text;

  CollectiveTable table = tabulate_collectives(target, places);
  for (auto& row : table.rows) std::ranges::transform(row, row.begin(), printable);
  std::vector<std::string> lines = align_columns(table.rows, table.alignment);
  if (!lines.empty()) lines.front() = palette(Ink::kDim, lines.front());
  if (!table.left_out.empty()) lines.push_back(palette(Ink::kDim, table.left_out));
  if (target.first_rank()) lines.push_back(describe_cost(target));
  for (const std::string& line : describe_rest(target, &places)) lines.push_back(printable(line));
  return fmt::format("{}  {}\n", text, fmt::join(lines, "\n  "));
}

/// With `fewest` notes of one rule or more, they get a line for all.
std::string render_findings(const Outcome& outcome, std::size_t fewest, const Places& places,
                            const Palette& palette) {
  const std::vector<Finding> findings = outcome.findings();
  std::map<std::string, std::vector<const Diagnostic*>> notes;
  for (const auto& [diagnostic, targets] : findings) {
    // Why a run is incomplete must be seen.
    if (diagnostic.severity == Severity::kNote && diagnostic.rule != "simulation-limit") {
      notes[diagnostic.rule].push_back(&diagnostic);
    }
  }
  std::erase_if(notes, [&](const auto& kind) { return kind.second.size() < fewest; });
  std::string text;
  for (const Finding& finding : findings) {
    const Diagnostic& diagnostic = finding.diagnostic;
    if (diagnostic.severity == Severity::kNote && notes.contains(diagnostic.rule)) continue;
    const auto heading = fmt::format("{}[{}]", spell(diagnostic.severity), diagnostic.rule);
    text += FindingWriter(diagnostic, places, palette)
                .write(heading, targets_to_name(finding, outcome));
    text += '\n';
  }
  for (const auto& [rule, folded] : notes) {
    const Diagnostic& first = *folded.front();
    text += fmt::format(
        "{}: {}: {}{}\n", palette(ink_of(Severity::kNote), fmt::format("note[{}]", rule)),
        printable(places.spell_line(first.location)), printable(first_line(first.message)),
        folded.size() == 1 ? "" : fmt::format(" (and {} more)", folded.size() - 1));
  }
  return notes.empty() ? text : text + palette(Ink::kDim, "--all-notes shows each note") + "\n\n";
}

}  // namespace

std::string render_full(const Outcome& outcome, const Places& places, const Palette& palette) {
  constexpr std::ptrdiff_t kLinesOfAScreen = 55;  // Beside those of progress.
  std::string summary;
  for (const TargetOutcome& target : outcome.targets) {
    summary += render_target(target, places, palette) + '\n';
  }
  const Ink ink = outcome.exit_status() == ExitStatus::kClean ? Ink::kGreen : Ink::kRed;
  summary += palette(ink, describe_verdict(outcome)) + '\n';
  if (outcome.all_notes) return render_findings(outcome, SIZE_MAX, places, palette) + summary;
  std::string text = render_findings(outcome, 2, places, palette) + summary;
  return std::ranges::count(text, '\n') <= kLinesOfAScreen
             ? text
             : render_findings(outcome, 1, places, palette) + summary;
}

std::string render_failures(const Outcome& outcome, const Places& places, const Palette& palette) {
  std::vector<std::string> parts;
  for (const Finding& failure : outcome.all_failures()) {
    parts.push_back(FindingWriter(failure.diagnostic, places, palette)
                        .write("shardlens", targets_to_name(failure, outcome)));
  }
  return fmt::format("{}", fmt::join(parts, "\n"));
}

Ink ink_of(Severity severity) {
  if (severity == Severity::kError) return Ink::kRed;
  return severity == Severity::kWarning ? Ink::kYellow : Ink::kCyan;
}

}  // namespace shardlens::cli
