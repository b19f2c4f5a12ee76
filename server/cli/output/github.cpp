#include <fmt/format.h>

#include "server/analysis/rule.h"
#include "server/cli/output/escape.h"
#include "server/cli/output/formats.h"
#include "server/cli/output/summary.h"

namespace shardlens::cli {
namespace {

/// GitHub drops a summary of more than 1 MiB.
constexpr std::size_t kMaxSummaryFindings = 200;
constexpr std::size_t kMaxCellBytes = 600;

std::string annotation(const Finding& finding, const Outcome& outcome, const Places& places) {
  const Diagnostic& diagnostic = finding.diagnostic;
  std::string properties;
  if (!diagnostic.location.file.empty()) {
    const Place place = places.place(diagnostic.location);
    properties = fmt::format("file={},line={},endLine={},", escape_annotation_property(place.file),
                             place.line, place.end_line);
    // GitHub takes columns only within one line.
    if (place.line == place.end_line) {
      properties += fmt::format("col={},endColumn={},", place.column, place.end_column);
    }
  }
  const std::string title = diagnostic.rule.empty()
                                ? "shardlens could not do its job"
                                : fmt::format("shardlens ({})", diagnostic.rule);
  std::vector<std::string> lines = describe_details(finding, outcome, places);
  lines.insert(lines.begin(), diagnostic.message);
  return fmt::format("::{} {}title={}::{}\n",
                     diagnostic.severity == Severity::kNote ? "notice" : spell(diagnostic.severity),
                     properties, escape_annotation_property(title),
                     escape_annotation(fmt::format("{}", fmt::join(lines, "\n"))));
}

std::string markdown_table(const std::vector<std::vector<std::string>>& rows,
                           std::string_view alignment) {
  std::string text;
  for (const auto& row : rows) {
    for (const std::string& cell : row) {
      text += fmt::format("| {}{} ", escape_markdown(cell.substr(0, kMaxCellBytes)),
                          cell.size() > kMaxCellBytes ? "..." : "");
    }
    text += "|\n";
    if (&row != &rows.front()) continue;
    for (const char side : alignment) text += side == '>' ? "|--:" : "|---";
    text += "|\n";
  }
  return text + '\n';
}

std::string findings_table(const Outcome& outcome, const Places& places) {
  const std::vector<Finding> findings = outcome.findings();
  if (findings.empty()) return "";
  std::vector<std::vector<std::string>> rows = {
      {"severity", "rule", "where", "finding", "targets"}};
  for (const auto& [diagnostic, targets] : findings) {
    if (rows.size() > kMaxSummaryFindings) break;
    rows.push_back({std::string(spell(diagnostic.severity)), diagnostic.rule,
                    places.spell_line(diagnostic.location), diagnostic.message,
                    fmt::format("{}", fmt::join(targets, ", "))});
  }
  std::string text = markdown_table(rows, "<<<<<");
  if (findings.size() > kMaxSummaryFindings) {
    text += fmt::format("The log has {} more.\n\n", findings.size() - kMaxSummaryFindings);
  }
  return text;
}

std::string target_section(const TargetOutcome& target, const Places& places) {
  std::string text = fmt::format("### {}\n\n- {}\n", escape_markdown(target.name),
                                 escape_markdown(describe_run(target)));
  if (target.first_rank()) text += fmt::format("- {}\n", describe_cost(target));
  for (const std::string& line : describe_rest(target)) {
    text += fmt::format("- {}\n", escape_markdown(line));
  }
  text += '\n';
  const CollectiveTable table = tabulate_collectives(target, places);
  if (!table.rows.empty()) text += markdown_table(table.rows, table.alignment);
  if (!table.left_out.empty()) text += escape_markdown(table.left_out) + "\n\n";
  return text;
}

}  // namespace

std::string render_github(const Outcome& outcome, const Places& places) {
  std::string text;
  for (const Finding& failure : outcome.all_failures())
    text += annotation(failure, outcome, places);
  for (const Finding& finding : outcome.findings()) text += annotation(finding, outcome, places);
  return text;
}

std::string render_job_summary(const Outcome& outcome, const Places& places) {
  std::string text = fmt::format("## shardlens: {}\n\n", describe_verdict(outcome));
  for (const Finding& failure : outcome.all_failures()) {
    std::vector<std::string> parts = describe_details(failure, outcome, places);
    parts.insert(parts.begin(), failure.diagnostic.message);
    text += fmt::format("> **Not checked:** {}\n\n",
                        escape_markdown(fmt::format("{}", fmt::join(parts, "; "))));
  }
  text += findings_table(outcome, places);
  for (const TargetOutcome& target : outcome.targets) text += target_section(target, places);
  return text;
}

}  // namespace shardlens::cli
