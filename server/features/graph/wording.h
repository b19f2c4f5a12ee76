#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "server/analysis/graph/outline.h"
#include "server/analysis/wording.h"
#include "server/features/graph/graph_view.h"

/// The words that text, JSON, DOT and hovers have in common.
namespace shardlens::graph_wording {

std::string_view spell(graph::Level level);
std::string_view spell(graph::Part part);
std::string_view spell(graph::Pass pass);
/// The protocol's name of a port's role; "tensor" for one without.
std::string_view spell_role(const graph::Port& port);

/// "12 nodes, 2 collectives, 1 MiB".
std::string spell_totals(const graph::Totals& totals);

/// "aten.mm", "redistribute", "fsdp.all_gather".
std::string operator_name(const graph::Graph& graph, const graph::Node& node);
/// "all_reduce(sum) on tp, 1 MiB".
std::string spell_collective(const graph::Graph& graph, Id op, std::int64_t bytes);
/// What a node does to placements, and what it communicates.
std::vector<std::string> remarks_on(const graph::Graph& graph, const graph::Node& node);

/// "(dp=2, tp=4)", for each mesh that a tensor of the graph lies on.
std::set<std::string> meshes_of(const graph::Graph& graph);

/// "model.py:12", without the folder.
std::string spell_place(const Location& location);

}  // namespace shardlens::graph_wording
