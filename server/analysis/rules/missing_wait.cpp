#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/fixes.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/wording.h"
#include "server/trace/notation.h"

namespace shardlens::rules {
namespace {

/// The bytes of a storage that a tensor covers without gaps.
struct Extent {
  Id storage = kNone;
  std::int64_t begin = 0, end = 0;

  [[nodiscard]] bool overlaps(const Extent& other) const {
    return storage == other.storage && begin < other.end && other.begin < end;
  }
};

/// Empty for a tensor with gaps, since two such may interleave.
Extent extent_of(const Trace& trace, Id value) {
  const TensorType& type = trace.type_of(value);
  std::int64_t span = 1;
  for (std::size_t dim = 0; dim < std::min(type.shape.size(), type.strides.size()); ++dim) {
    span += (type.shape[dim] - 1) * type.strides[dim];
  }
  const std::int64_t begin = trace.values[value].offset * type.item_bytes;
  return {trace.values[value].storage, begin, span == type.elements() ? begin + type.bytes() : 0};
}

/// A tensor that a collective is still reading or writing.
struct InFlight {
  Id collective = kNone;
  Id value = kNone;
  Extent extent;
  bool receives = false;
};

/// Whether the user's own code asked for a handle. A library may wait in ways that leave no trace.
bool is_started_by_hand(const Trace& trace, const Op& op, const Sources& sources) {
  const std::string& agent = trace.contexts[op.context].agent;
  // DDP runs the user's communication hook.
  if (op.parent != kNone || op.failed || !(agent.empty() || agent == "ddp") ||
      !trace.calls[op.call].name.starts_with("c10d.")) {
    return false;
  }
  const auto site = sources.call(trace.location_of(op));
  return site && (site->keyword("async_op") != nullptr || site->name == "isend" ||
                  site->name == "irecv" || site->name == "batch_isend_irecv");
}

/// By the number of ops that have begun: the collectives that are over by then, with all before
/// them on their group. kNone stands for all collectives.
std::multimap<Id, Id> completions_of(const Trace& trace) {
  std::multimap<Id, Id> completions;
  std::set<Id> dropped;
  // DDP waits for the future that its hook returns.
  const auto is_watched = [&](const Fact& fact) {
    return fact.kind == "watched" ||
           (fact.kind == "future" && trace.contexts[trace.ops[fact.op].context].agent == "ddp");
  };
  for (const Fact& fact : trace.facts) {
    if (fact.kind == "handle_dropped") {
      dropped.insert(fact.op);
    } else if (fact.op != kNone && is_watched(fact)) {
      completions.emplace(fact.before, fact.op);
    } else if (fact.kind == "stream_wait" && fact.number("stream") < 0) {
      completions.emplace(fact.before, kNone);
    }
  }
  for (const Wait& wait : trace.waits) {
    if (!dropped.contains(wait.op)) {
      completions.emplace(wait.before, wait.op);
    }
  }
  return completions;
}

std::optional<Fix> wait_before(const Location& start, const Location& use, const Sources& sources) {
  const syntax::Node assignment = sources.node(start).parent();
  const syntax::Node handle = assignment.field("left");
  if (assignment.kind() != "assignment" || handle.kind() != "identifier" ||
      sources.call(start)->name == "batch_isend_irecv" || use.file != start.file) {
    return std::nullopt;
  }
  const std::string statement = fmt::format("{}.wait()", handle.text());
  const auto edit = insert_between(sources, start, use, statement);
  return edit ? std::optional(Fix{.title = "Wait for the collective", .edits = {*edit}})
              : std::nullopt;
}

Diagnostic report_use(const Trace& trace, const InFlight& flight, Id use, const Sources& sources) {
  const Op& started = trace.ops[flight.collective];
  const std::string_view kind = spell(trace.calls[started.call].collective->kind);
  const std::string name = name_of(trace, sources, flight.value, "a tensor");
  Diagnostic diagnostic{.severity = Severity::kError,
                        .message = fmt::format("{} is {} before its {} was waited for", name,
                                               flight.receives ? "used" : "changed", kind),
                        .location = trace.location_of(trace.ops[use]),
                        .label = fmt::format("the {} may still be {} it", kind,
                                             flight.receives ? "writing" : "reading"),
                        .help = {"call `wait()` on the handle that it returns, before this line"},
                        .ranks = {trace.rank}};
  relate(diagnostic, trace.location_of(started), fmt::format("the {} starts here", kind));
  if (auto fix = wait_before(trace.location_of(started), diagnostic.location, sources)) {
    diagnostic.fixes.push_back(std::move(*fix));
  }
  return diagnostic;
}

const InFlight* disturbed_by(const Trace& trace, const Op& op, const std::vector<InFlight>& all) {
  const Call& call = trace.calls[op.call];
  const bool reads = call.kind == Call::Kind::kCompute || call.kind == Call::Kind::kRead;
  const auto inputs = trace.inputs(op);
  for (int position = 0; position < std::ssize(inputs); ++position) {
    const bool writes =
        call.kind != Call::Kind::kView && std::ranges::binary_search(call.writes, position);
    const Extent touched = extent_of(trace, inputs[position]);
    const auto found = std::ranges::find_if(all, [&](const InFlight& flight) {
      return (writes || (reads && flight.receives)) && flight.extent.overlaps(touched);
    });
    if (found != all.end()) {
      return &*found;
    }
  }
  return nullptr;
}

void find_early_uses(const Trace& trace, const Sources& sources, Findings& findings) {
  const std::multimap<Id, Id> completions = completions_of(trace);
  const auto group_of = [&](Id op) { return trace.calls[trace.ops[op].call].collective->group; };
  std::vector<InFlight> in_flight;
  std::set<std::pair<Location, Location>> pairs;  // A loop over parameters is one fault.
  auto completion = completions.begin();
  for (Id id = 0; id < std::ssize(trace.ops); ++id) {
    for (; completion != completions.end() && completion->first <= id; ++completion) {
      const Id over = completion->second;
      std::erase_if(in_flight, [&](const InFlight& flight) {
        return over == kNone ||
               (flight.collective <= over && trace.calls[trace.ops[over].call].collective &&
                group_of(flight.collective) == group_of(over));
      });
    }
    const Op& op = trace.ops[id];
    const Call& call = trace.calls[op.call];
    if (op.compound || op.failed) {
      continue;
    }
    if (call.collective && is_started_by_hand(trace, op, sources)) {
      const auto inputs = trace.inputs(op);
      for (const bool receives : {true, false}) {
        for (const int position : receives ? call.writes : call.collective->sends) {
          const bool is_root = call.collective->kind == CollectiveKind::kBroadcast &&
                               call.collective->peer == trace.rank;
          in_flight.push_back(
              {id, inputs[position], extent_of(trace, inputs[position]),
               receives && !is_root && call.collective->kind != CollectiveKind::kSend});
        }
      }
    } else if (!call.collective && !in_flight.empty()) {
      if (const InFlight* flight = disturbed_by(trace, op, in_flight)) {
        const Location start = trace.location_of(trace.ops[flight->collective]);
        if (pairs.emplace(start, trace.location_of(op)).second) {
          findings.push_back(report_use(trace, *flight, id, sources));
        }
        std::erase_if(in_flight, [reported = flight->collective](const InFlight& other) {
          return other.collective == reported;
        });
      }
    }
  }
}

void find_missing_wait(const Evidence& evidence, Findings& findings) {
  for (const Trace* trace : evidence.ranks()) {
    find_early_uses(*trace, evidence.sources(), findings);
  }
}

}  // namespace

const Rule kMissingWait{
    .name = "missing-wait",
    .severity = Severity::kError,
    .summary = "a tensor is used or changed before its collective was waited for",
    .explanation = R"(With `async_op=True`, and with `isend` and `irecv`, the call returns at once
and the data moves later. Until `wait()`, what is received may be old, new or half of each, and a
change to what is sent may or may not arrive. Small runs often get the right numbers by luck.

A wait for a later call on the same group, `is_completed()`, a use of its future and
`torch.cuda.synchronize()` count as waiting. Other parts of the same buffer may be used meanwhile.)",
    .bad = R"py(
total = torch.full((8,), float(dist.get_rank()))
work = dist.all_reduce(total, async_op=True)
mean = total / 2
)py",
    .good = R"py(
total = torch.full((8,), float(dist.get_rank()))
work = dist.all_reduce(total, async_op=True)
work.wait()
mean = total / 2
)py",
    .is_silent_fault = true,
    .check = find_missing_wait,
};

}  // namespace shardlens::rules
