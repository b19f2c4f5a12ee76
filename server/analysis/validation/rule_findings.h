#pragma once

#include <string>
#include <vector>

#include "server/analysis/diagnostic.h"
#include "server/analysis/validation/report.h"
#include "server/trace/capture.h"

/// What the rules of `check` find in a validation's own recordings, and how its trace keeps that.
namespace shardlens::validation {

/// The warnings and errors of the rules for silent faults. No configuration applies yet.
std::vector<Diagnostic> find_silent_faults(const Capture& recorded);

/// Names the branches of the training loop that no rank took.
void add_unreached_code(Report& report, const Capture& recorded);

/// As a fact of `kind`, and one of `kind`_related for each further place. Fixes are left out.
void add_finding(Report& report, const std::string& kind, const Diagnostic& finding,
                 const Trace& source);
std::vector<Diagnostic> findings_in(const Trace& validation, const std::string& kind);

}  // namespace shardlens::validation
