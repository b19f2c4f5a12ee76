#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <unordered_map>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/wording.h"
#include "server/trace/notation.h"

namespace shardlens::rules {
namespace {

bool is_redistribution(const Trace& trace, const Op& op) {
  return trace.calls[op.call].name.ends_with("redistribute") && op.compound &&
         op.input_count == 1 && op.output_count == 1;
}

/// The first axis on which `op` turns a placement of one kind into the other.
std::optional<std::size_t> axis_of_change(const Trace& trace, const Op& op, Placement::Kind from,
                                          Placement::Kind to) {
  const TensorType& before = trace.type_of(trace.inputs(op)[0]);
  const TensorType& after = trace.type_of(trace.outputs(op)[0]);
  for (std::size_t axis = 0; axis < std::min(before.placements.size(), after.placements.size());
       ++axis) {
    if (before.placements[axis].kind == from && after.placements[axis].kind == to &&
        trace.meshes[before.mesh].shape[axis] > 1) {
      return axis;
    }
  }
  return std::nullopt;
}

bool is_ordinary_forward(const Context& context) {
  return context.agent.empty() && !context.recompute && context.phase != Phase::kBackward;
}

void find_repeated_gathers(const Trace& trace, const Sources& sources, Findings& findings) {
  using Gathered = std::tuple<Id, std::int64_t, std::int64_t>;  // Group, offset and bytes.
  std::unordered_map<Id, std::map<Gathered, Id>> gathers;       // By storage, since it was written.
  std::set<Id> reported;
  for (Id id = 0; id < std::ssize(trace.ops); ++id) {
    const Op& op = trace.ops[id];
    const Call& call = trace.calls[op.call];
    const Context& context = trace.contexts[op.context];
    for (const int position : call.writes) {
      gathers.erase(trace.values[trace.inputs(op)[position]].storage);
    }
    if (context.phase == Phase::kBackward && !gathers.empty()) {
      gathers = {};
    }
    if (!call.collective || call.collective->kind != CollectiveKind::kAllGather ||
        call.collective->sends.size() != 1 || call.collective->group == kNone ||
        !is_ordinary_forward(context)) {
      continue;
    }
    // A redistribution may send a contiguous or padded copy of its operand.
    const bool enclosed = op.parent != kNone && is_redistribution(trace, trace.ops[op.parent]);
    const Id value = enclosed ? trace.inputs(trace.ops[op.parent])[0]
                              : trace.inputs(op)[call.collective->sends[0]];
    const Id shard = trace.values[value].local == kNone ? value : trace.values[value].local;
    const auto [earlier, fresh] = gathers[trace.values[value].storage].try_emplace(
        {call.collective->group, trace.values[shard].offset, call.collective->bytes}, id);
    if (fresh || (enclosed && trace.ops[earlier->second].parent == op.parent) ||
        !reported.insert(context.frame == kNone ? kNone : trace.frames[context.frame].range)
             .second) {
      continue;
    }
    Diagnostic diagnostic{
        .severity = Severity::kNote,
        .message = fmt::format("{} is gathered on `{}` again, though it has not changed: {}",
                               name_of(trace, sources, value, "a tensor"),
                               spell_group(trace.groups[call.collective->group]),
                               spell_bytes(call.collective->bytes)),
        .location = trace.location_of(op),
        .help = {
            "gather it once and keep the result; for a module's input, use `PrepareModuleInput`"}};
    relate(diagnostic, trace.location_of(trace.ops[earlier->second]), "it is first gathered here");
    findings.push_back(std::move(diagnostic));
  }
}

void find_round_trips(const Trace& trace, Findings& findings) {
  using Kind = Placement::Kind;
  struct Gather {
    Id op = kNone;
    std::size_t axis = 0;
    Id sharded_at = kNone;
  };
  std::map<Id, Gather> unused;  // By the storage of the gathered tensor.
  for (Id id = 0; id < std::ssize(trace.ops); id = std::max(trace.ops[id].end, id + 1)) {
    const Op& op = trace.ops[id];
    const Call& call = trace.calls[op.call];
    const bool redistributes = is_redistribution(trace, op);
    if (trace.contexts[op.context].phase == Phase::kBackward || call.kind == Call::Kind::kWait ||
        call.name.ends_with("_local") || (call.kind == Call::Kind::kView && !op.compound)) {
      continue;
    }
    for (const Id input : trace.inputs(op)) {
      const auto gather = unused.find(trace.values[input].storage);
      if (gather != unused.end() && redistributes &&
          axis_of_change(trace, op, Kind::kReplicate, Kind::kShard) == gather->second.axis) {
        gather->second.sharded_at = id;
      } else if (gather != unused.end()) {
        unused.erase(gather);
      }
    }
    if (redistributes && is_ordinary_forward(trace.contexts[op.context])) {
      if (const auto axis = axis_of_change(trace, op, Kind::kShard, Kind::kReplicate)) {
        unused[trace.values[trace.outputs(op)[0]].storage] = {id, *axis};
      }
    }
  }
  for (const auto& [storage, gather] : unused) {
    if (gather.sharded_at != kNone) {
      const TensorType& type = trace.type_of(trace.outputs(trace.ops[gather.op])[0]);
      Diagnostic diagnostic{
          .severity = Severity::kNote,
          .message =
              fmt::format("{} are gathered on `{}` only to be sharded again",
                          spell_bytes(type.bytes()), trace.meshes[type.mesh].names[gather.axis]),
          .location = trace.location_of(trace.ops[gather.op]),
          .help = {"redistribute straight to the second placement"}};
      relate(diagnostic, trace.location_of(trace.ops[gather.sharded_at]), "it is sharded here");
      findings.push_back(std::move(diagnostic));
    }
  }
}

void find_redundant_collective(const Evidence& evidence, Findings& findings) {
  if (!evidence.ranks().empty()) {
    const Trace& trace = *evidence.ranks().front();
    find_repeated_gathers(trace, evidence.sources(), findings);
    if (trace.ending == Trace::Ending::kFinished) {
      find_round_trips(trace, findings);
    }
  }
}

}  // namespace

const Rule kRedundantCollective{
    .name = "redundant-collective",
    .severity = Severity::kNote,
    .summary = "the same value is gathered again, or gathered and at once sharded",
    .explanation = R"(Three column-parallel layers that share a sharded input gather it three
times, unless the parent module gathers it once with `PrepareModuleInput`. A tensor that is
gathered only to be sharded again needs one all-to-all at most. FSDP and activation checkpointing
gather again on purpose, and are not reported.)",
    .bad = R"py(
x = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)])
a = x.full_tensor().sin()
b = x.full_tensor().cos()
)py",
    .good = R"py(
x = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)]).full_tensor()
a = x.sin()
b = x.cos()
)py",
    .check = find_redundant_collective,
};

}  // namespace shardlens::rules
