#pragma once

#include <string>
#include <vector>

#include "server/cli/compare/ranking.h"
#include "server/cli/terminal.h"

/// The output of `compare`. The runs are never none, and stand best first.
namespace shardlens::cli {

std::string render_ranking(const std::vector<ComparedRun>& runs, const std::string& gpu,
                           const Palette& palette);
std::string render_ranking_json(const std::vector<ComparedRun>& runs);
std::string render_ranking_csv(const std::vector<ComparedRun>& runs);
/// An SVG picture of speed against memory.
std::string render_ranking_plot(const std::vector<ComparedRun>& runs, const std::string& gpu);

}  // namespace shardlens::cli
