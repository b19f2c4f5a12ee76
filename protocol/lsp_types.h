#pragma once

#include <compare>

#include "protocol/json_rpc.h"
#include "protocol/line_index.h"

namespace shardlens {

/// LSP's `Range`.
struct PositionRange {
  Position start;
  Position end;

  /// Whether they overlap or one ends where the other starts.
  [[nodiscard]] bool touches(const PositionRange& other) const {
    return start <= other.end && other.start <= end;
  }
  auto operator<=>(const PositionRange&) const = default;
};

PositionRange position_range(const LineIndex& lines, const TextRange& range,
                             PositionEncoding encoding);

void to_json(Json& json, const Position& position);
void from_json(const Json& json, Position& position);
void to_json(Json& json, const PositionRange& range);
void from_json(const Json& json, PositionRange& range);
void to_json(Json& json, PositionEncoding encoding);

}  // namespace shardlens
