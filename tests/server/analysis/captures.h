#pragma once

#include <functional>
#include <string>
#include <vector>

#include "server/analysis/analysis.h"
#include "server/analysis/rule.h"
#include "tests/support/trace_builder.h"

namespace shardlens::testing {

/// Writes what one rank does, given a mesh with the one axis "tp".
using Script = std::function<void(TraceBuilder& run, Id mesh)>;

/// A finished capture of all ranks of a script with this text.
inline Capture capture_of(const std::string& text, const Script& script, int world_size = 2) {
  Capture capture{.script = "/p/train.py", .world_size = world_size, .finished = true};
  for (int rank = 0; rank < world_size; ++rank) {
    TraceBuilder run(rank, world_size);
    run.file(capture.script, text);
    script(run, run.mesh({{"tp", world_size}}));
    capture.ranks[rank] = run.build();
  }
  return capture;
}

/// "2: error[rule] message" for each diagnostic.
inline std::vector<std::string> findings_in(const Capture& capture, const Settings& settings = {}) {
  std::vector<std::string> lines;
  for (const Diagnostic& found : analyze(capture, settings).diagnostics) {
    lines.push_back(std::to_string(found.location.range.begin.line) + ": " +
                    std::string(spell(found.severity)) + "[" + found.rule + "] " + found.message);
  }
  return lines;
}

using Lines = std::vector<std::string>;

}  // namespace shardlens::testing
