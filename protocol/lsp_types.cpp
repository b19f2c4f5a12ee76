#include "protocol/lsp_types.h"

#include <algorithm>
#include <limits>

#include <nlohmann/json.hpp>

namespace shardlens {
namespace {

/// Clients write "the end of the line" as the largest number that they know.
int saturated(const Json& number) {
  return static_cast<int>(
      std::clamp<double>(number.get<double>(), 0, std::numeric_limits<int>::max()));
}

}  // namespace

PositionRange position_range(const LineIndex& lines, const TextRange& range,
                             PositionEncoding encoding) {
  return {lines.position(range.begin, encoding), lines.position(range.end, encoding)};
}

void to_json(Json& json, const Position& position) {
  json = {{"line", position.line}, {"character", position.character}};
}

void from_json(const Json& json, Position& position) {
  position = {saturated(json.at("line")), saturated(json.at("character"))};
}

void to_json(Json& json, const PositionRange& range) {
  json = {{"start", range.start}, {"end", range.end}};
}

void from_json(const Json& json, PositionRange& range) {
  range = {json.at("start").get<Position>(), json.at("end").get<Position>()};
}

void to_json(Json& json, PositionEncoding encoding) {
  switch (encoding) {
    case PositionEncoding::kUtf8:
      json = "utf-8";
      break;
    case PositionEncoding::kUtf16:
      json = "utf-16";
      break;
    case PositionEncoding::kUtf32:
      json = "utf-32";
      break;
  }
}

}  // namespace shardlens
