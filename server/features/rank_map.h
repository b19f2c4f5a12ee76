#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "server/trace/capture.h"

namespace shardlens {

/// A mesh axis whose ranks lie at even distances, as `init_device_mesh` lays them out.
struct RankAxis {
  std::string name;
  int size = 1;
  int stride = 1;
  bool is_pipeline = false;  ///< Its ranks send and receive, so each may run other code.

  [[nodiscard]] int position_of(int rank) const { return rank / stride % size; }
  /// The rank that differs from `rank` only by standing at `position` on this axis.
  [[nodiscard]] int moved(int rank, int position) const {
    return rank + ((position - position_of(rank)) * stride);
  }
};

/// None when the group's ranks are not laid out so.
std::optional<RankAxis> axis_of(const Group& group, std::string name);

/// Where each rank of a cluster stands, recorded or not.
struct RankMap {
  std::vector<RankAxis> axes;  ///< The slowest first.
  /// For each recorded rank, the stages of `torch.distributed.pipelining` that it ran.
  std::map<int, std::vector<int>> stages;

  /// "stage 1, pp=1 dp=0". Empty where the rank's number says it all.
  [[nodiscard]] std::string describe(int rank) const;
  /// "stage 1" or "stages 0, 2"; empty without a pipeline.
  [[nodiscard]] std::string describe_stages(int rank) const;
  /// The first recorded rank of each part of a pipeline, torch's or one written by hand. Without a
  /// pipeline, that is one rank.
  [[nodiscard]] std::vector<int> first_of_each_stage() const;
  /// The rank with these positions on axes, or this "stage", that is otherwise where `from` is.
  /// Throws std::invalid_argument with a message for the user.
  [[nodiscard]] int rank_at(const std::map<std::string, int>& coordinate, int from) const;
};

RankMap map_ranks(const Capture& capture);

/// "0-3, 8".
std::string spell_ranks(std::span<const int> ranks);
/// "rank 3" or "ranks 0-3, 8".
std::string name_ranks(std::span<const int> ranks);

}  // namespace shardlens
