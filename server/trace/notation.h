#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "server/trace/trace.h"

/// How every message, hover and graph spells the things of a trace.
namespace shardlens {

/// "f32[8, 32]".
std::string spell_shape(const TensorType& type);
/// "S(0)", or "S(0)R" on two axes, as PyTorch prints it.
std::string spell_placements(const TensorType& type);
/// "DTensor(f32[8, 32], S(0))", or "f32[8, 32]" for a plain tensor.
std::string spell_type(const TensorType& type);
/// "S(0) on dp, R on tp".
std::string spell_placements_on_axes(const Trace& trace, const TensorType& type);
/// "Shard(1)", "Replicate()", "Partial(sum)".
std::string spell_long(const Placement& placement);
/// "(dp=2, tp=4)".
std::string spell_mesh(const Mesh& mesh);
/// The group's name, or its ranks when it has none: "tp", "ranks 0,2".
std::string spell_group(const Group& group);
/// The same without its label.
std::string spell_bare_group(const Group& group);
/// "512 B", "8 MiB", "1.5 GiB".
std::string spell_bytes(std::int64_t bytes);
/// "all_gather".
std::string_view spell(CollectiveKind kind);
/// "forward".
std::string_view spell(Phase phase);

}  // namespace shardlens
