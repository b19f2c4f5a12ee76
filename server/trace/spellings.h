#pragma once

#include <array>
#include <string_view>

/// The protocol's names of the trace's enumerators, in the order of their declaration.
namespace shardlens {

inline constexpr auto kPhaseNames =
    std::to_array<std::string_view>({"setup", "forward", "backward", "optimizer"});

inline constexpr auto kCollectiveNames = std::to_array<std::string_view>(
    {"all_gather", "all_reduce", "reduce_scatter", "all_to_all", "broadcast", "scatter", "gather",
     "reduce", "send", "recv", "barrier"});

inline constexpr auto kCallKindNames = std::to_array<std::string_view>(
    {"compute", "view", "factory", "random", "collective", "wait", "boundary", "read"});

inline constexpr auto kPlacementNames =
    std::to_array<std::string_view>({"replicate", "shard", "partial"});

inline constexpr auto kSubjectNames = std::to_array<std::string_view>({"value", "module", "mesh"});

inline constexpr auto kRoleNames =
    std::to_array<std::string_view>({"parameter", "buffer", "gradient", "optimizer_state", "input",
                                     "output", "loss", "tangent", "saved"});

inline constexpr auto kEndingNames =
    std::to_array<std::string_view>({"not_yet", "finished", "raised", "stopped"});

}  // namespace shardlens
