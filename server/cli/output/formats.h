#pragma once

#include <string>

#include "server/cli/outcome.h"
#include "server/cli/output/places.h"
#include "server/cli/terminal.h"

/// The output formats, a file each. They only render; docs/cli.md describes them.
namespace shardlens::cli {

/// Findings with their source, then a summary of each target. Failures are left to stderr.
std::string render_full(const Outcome& outcome, const Places& places, const Palette& palette);
/// The failures alone, in the manner of the full format.
std::string render_failures(const Outcome& outcome, const Places& places, const Palette& palette);
/// A line for each finding and each target. Failures are left to stderr.
std::string render_concise(const Outcome& outcome, const Places& places, const Palette& palette);
std::string render_json(const Outcome& outcome, const Places& places);
std::string render_sarif(const Outcome& outcome, const Places& places);
/// Workflow commands, which GitHub Actions shows as annotations.
std::string render_github(const Outcome& outcome, const Places& places);
/// Markdown for the page of a GitHub Actions job.
std::string render_job_summary(const Outcome& outcome, const Places& places);
std::string render_junit(const Outcome& outcome, const Places& places);

Ink ink_of(Severity severity);

}  // namespace shardlens::cli
