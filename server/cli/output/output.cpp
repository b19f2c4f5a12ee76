#include "server/cli/output/output.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

#include <fmt/format.h>
#include <unistd.h>

#include "server/cli/output/formats.h"
#include "server/workspace/files.h"
#include "server/workspace/setup_error.h"

namespace shardlens::cli {
namespace {

/// Empty when the folder is gone, so that even this failure can be shown.
std::filesystem::path current_folder() {
  std::error_code gone;
  return std::filesystem::current_path(gone);
}

void append_job_summary(const Outcome& outcome, const Places& places) {
  const std::string file = environment_variable("GITHUB_STEP_SUMMARY");
  if (file.empty()) return;
  if (!(std::ofstream(file, std::ios::app) << render_job_summary(outcome, places) << std::flush)) {
    throw SetupError(fmt::format("cannot write the job summary to {}", file),
                     "set GITHUB_STEP_SUMMARY to a file that can be written, or unset it");
  }
}

std::string render(const std::string& format, const Outcome& outcome, const Places& places) {
  if (format == "json") return render_json(outcome, places);
  if (format == "sarif") return render_sarif(outcome, places);
  if (format == "github") return render_github(outcome, places);
  if (format == "junit") return render_junit(outcome, places);
  if (outcome.targets.empty()) return "";
  const Palette palette = Palette::of(STDOUT_FILENO);
  return format == "concise" ? render_concise(outcome, places, palette)
                             : render_full(outcome, places, palette);
}

bool failures_are_findings(const Outcome& outcome) {
  const std::vector<Finding> findings = outcome.findings();
  return std::ranges::all_of(outcome.all_failures(), [&](const Finding& failure) {
    return std::ranges::any_of(findings, [&](const Finding& finding) {
      return finding.diagnostic.message == failure.diagnostic.message;
    });
  });
}

}  // namespace

void OutputOptions::add_to(Syntax& syntax) {
  syntax.options.push_back({.name = "--format",
                            .help = "How findings are written",
                            .value = &format_,
                            .choices = {"full", "concise", "json", "sarif", "github", "junit"}});
  syntax.options.push_back({.name = "--fail-on",
                            .help = "The mildest finding that gives exit status 1",
                            .value = &fail_on_,
                            .choices = {"error", "warning", "never"}});
  syntax.options.push_back({.name = "--all-notes",
                            .help = "Show each note in full, not a line for each kind",
                            .value = &all_notes_});
}

ExitStatus OutputOptions::print(const std::function<void(Outcome&)>& work) const {
  Outcome outcome{.all_notes = all_notes_};
  if (fail_on_ == "error") outcome.fail_on = Severity::kError;
  if (fail_on_ == "never") outcome.fail_on.reset();
  try {
    work(outcome);
  } catch (const SetupError& error) {
    outcome.failures.push_back(error.failure());
  }

  const bool for_github = format_ == "sarif" || format_ == "github";
  const Places places(outcome, for_github ? repository_root(current_folder()) : current_folder());
  write_stdout(render(format_, outcome, places));
  const bool shown_in_full = format_ == "full" && isatty(STDOUT_FILENO) && isatty(STDERR_FILENO);
  if (!shown_in_full || !failures_are_findings(outcome)) print_failures(outcome);
  if (format_ == "github") append_job_summary(outcome, places);
  return outcome.exit_status();
}

void print_failures(const Outcome& outcome) {
  if (outcome.complete()) return;
  write_stderr(
      render_failures(outcome, Places(outcome, current_folder()), Palette::of(STDERR_FILENO)));
}

}  // namespace shardlens::cli
