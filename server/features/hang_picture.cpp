#include "server/features/hang_picture.h"

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include <fmt/format.h>

#include "server/features/graph/wording.h"

namespace shardlens {
namespace {

std::string without_quotes(std::string text) {
  std::erase(text, '`');
  return text;
}

std::string title_of_lane(const Lane& lane, const RankMap& ranks) {
  const std::string stages = ranks.describe_stages(lane.ranks.front());
  const bool shared = std::ranges::all_of(
      lane.ranks, [&](int rank) { return ranks.describe_stages(rank) == stages; });
  return name_ranks(lane.ranks) + (shared && !stages.empty() ? " (" + stages + ")" : "");
}

}  // namespace

Listing draw_hang(const Diagnostic& hang, const RankMap& ranks) {
  Listing lines = {{"# " + hang.message, hang.location}};
  for (const Lane& lane : hang.lanes) {
    lines.insert(lines.end(), {{}, {title_of_lane(lane, ranks), lane.stand.location}});
    std::size_t width = 0;
    for (const RelatedLocation& call : lane.passed) width = std::max(width, call.message.size());
    const auto add = [&](std::string_view mark, const RelatedLocation& call,
                         const std::string& words) {
      const bool has_place = !call.location.file.empty();
      lines.push_back(
          {fmt::format("  {} {:{}}{}", mark, without_quotes(words),
                       has_place ? std::max(width, lane.stand.message.size() + 9) : 1,
                       has_place ? "  # " + graph_wording::spell_place(call.location) : ""),
           call.location});
    };
    for (const RelatedLocation& call : lane.passed) add("├─○", call, call.message);
    add(lane.waits ? "└─■" : "└─▶", lane.stand,
        (lane.waits ? "waits in " : "") + lane.stand.message);
  }
  lines.emplace_back();
  for (const std::string& note : hang.notes) lines.push_back({"# note: " + note});
  for (const std::string& help : hang.help) lines.push_back({"# help: " + help});
  return lines;
}

}  // namespace shardlens
