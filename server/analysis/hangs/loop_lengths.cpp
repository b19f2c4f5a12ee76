#include "server/analysis/hangs/loop_lengths.h"

#include <algorithm>
#include <map>
#include <string_view>
#include <vector>

namespace shardlens::hangs {
namespace {

/// The collectives of `rank` in which `other` takes part.
std::vector<Id> shared_with(const Meetings::Rank& rank, int other) {
  std::vector<bool> member;
  for (const Group& group : rank.trace->groups) {
    member.push_back(std::ranges::count(group.ranks, other) > 0);
  }
  std::vector<Id> shared;
  for (const StartedCall& call : rank.calls) {
    if (!is_message(*call.collective) && member[call.collective->group]) {
      shared.push_back(call.op);
    }
  }
  return shared;
}

/// The body of the loop with that header, unless it may end otherwise than with its last item, or
/// DDP's `join` may stand in for the ranks that are done.
std::optional<TextRange> body_of_plain_loop(const Location& header, const Sources& sources) {
  syntax::Node loop = sources.node(header);
  while (loop && loop.kind() != "for_statement") {
    loop = loop.parent();
  }
  bool plain =
      loop && sources.files_with(".join():").empty() && sources.files_with("Join(").empty();
  loop.walk([&](const syntax::Node& node, int /*depth*/) {
    const std::string_view kind = node.kind();
    plain = plain && kind != "break_statement" && kind != "return_statement" &&
            kind != "continue_statement";
    return plain;
  });
  return plain ? std::optional(loop.field("body").range()) : std::nullopt;
}

}  // namespace

std::optional<Disagreement> compare_loops(const Meetings::Rank& ours, const Meetings::Rank& theirs,
                                          const Sources& sources) {
  const auto lengths_of = [](const Trace& trace) {
    std::map<Location, int> lengths;
    for (const Fact& fact : trace.facts) {
      if (fact.kind == "loop_left" && fact.number("length") > 0) {
        lengths.try_emplace(trace.location_of_frame(fact.frame),
                            static_cast<int>(std::min(fact.number("length"), 1e9)));
      }
    }
    return lengths;
  };
  auto their_lengths = lengths_of(*theirs.trace);
  for (const auto& [header, length] : lengths_of(*ours.trace)) {
    const auto [shorter, longer] = std::minmax(length, their_lengths[header]);
    const auto body =
        shorter > 0 && shorter < longer ? body_of_plain_loop(header, sources) : std::nullopt;
    const Meetings::Rank& waiting = length == longer ? ours : theirs;
    const Trace& trace = *waiting.trace;
    const Trace* done = length == longer ? theirs.trace : ours.trace;
    for (const Id op : body ? shared_with(waiting, done->rank) : std::vector<Id>()) {
      for (Id frame = trace.contexts[trace.ops[op].context].frame; frame != kNone;
           frame = trace.frames[frame].caller) {
        const Location place = trace.location_of_frame(frame);
        if (place.file == header.file && body->contains(place.range)) {
          return Disagreement{
              Disagreement::Kind::kRepeats, {&trace, op, longer}, {done, kNone, shorter}};
        }
      }
    }
  }
  return std::nullopt;
}

}  // namespace shardlens::hangs
