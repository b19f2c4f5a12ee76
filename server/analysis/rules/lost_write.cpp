#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/wording.h"
#include "server/trace/notation.h"

namespace shardlens::rules {
namespace {

/// A redistribution that made new memory, which the script may take for the original's.
struct Copy {
  Id op = kNone;        ///< The redistribution.
  Id original = kNone;  ///< The DTensor that the script passed.
  bool implicit = false;
  Id write = kNone;  ///< The first op that changed the copy.
};

Id storage_of(const Trace& trace, Id value) { return trace.values[value].storage; }

/// The copies that an outermost op hands to the script as a view, or writes to.
void note_copies(const Trace& trace, Id id, std::map<Id, Copy>& copies) {
  const Op& op = trace.ops[id];
  const Call& call = trace.calls[op.call];
  const bool asked = call.name == "dtensor.redistribute";
  for (Id inner = id;
       inner < op.end && (asked || call.kind == Call::Kind::kView || !call.writes.empty());
       ++inner) {
    const Op& moved = trace.ops[inner];
    if (!moved.compound || !trace.calls[moved.call].name.ends_with("redistribute") ||
        moved.input_count != 1 || moved.output_count != 1) {
      continue;
    }
    const Id from = storage_of(trace, trace.inputs(moved)[0]);
    const Id to = storage_of(trace, trace.outputs(moved)[0]);
    const Id original = trace.inputs(op)[call.writes.empty() ? 0 : call.writes[0]];
    if (from != to && from == storage_of(trace, original)) {
      copies.try_emplace(to, Copy{inner, original, !asked});
    }
  }
}

/// Whether the script drops the tensor that it wrote to: the statement is there only for the
/// write, and nothing that follows mentions its target.
bool is_dropped(const Trace& trace, const Copy& copy, const Sources& sources) {
  const Location write = trace.location_of(trace.ops[copy.write]);
  const Location made = trace.location_of(trace.ops[copy.op]);
  const syntax::Node node = sources.node(write);
  const bool for_effect =
      node.parent().kind() == "expression_statement" || node.parent().field("left") == node;
  if (!for_effect || write.file != made.file) {
    return false;
  }
  if (write.range.contains(made.range)) {
    return true;
  }
  const std::string name = sources.assigned_name(made);
  const auto function_of = [&](Id op) {
    const Frame& frame = trace.frames[trace.contexts[trace.ops[op].context].frame];
    return std::pair(frame.function, frame.caller);
  };
  return !name.empty() && name.find_first_of(".[,") == std::string::npos &&
         node.text().starts_with(name) && function_of(copy.op) == function_of(copy.write) &&
         !sources.mentioned_after(write, name);
}

Diagnostic report(const Trace& trace, const Copy& copy, const Sources& sources) {
  const std::string name = name_of(trace, sources, copy.original, "the DTensor");
  Diagnostic diagnostic{
      .severity = Severity::kError,
      .message =
          fmt::format("this write changes a redistributed copy, and {} stays as it was", name),
      .location = trace.location_of(trace.ops[copy.write]),
      .label = fmt::format(
          "{} is {}; the copy is {}", name,
          spell_placements_on_axes(trace, trace.type_of(copy.original)),
          spell_placements_on_axes(trace, trace.type_of(trace.outputs(trace.ops[copy.op])[0]))),
      .help = {"write to the whole DTensor through a mask, with `mul_`, `masked_fill_` or `copy_`",
               "or change this rank's part of `to_local()`"}};
  relate(diagnostic, trace.location_of(trace.ops[copy.op]), "the copy is made here");
  return diagnostic;
}

void check_rank(const Trace& trace, const Sources& sources, Findings& findings) {
  std::map<Id, Copy> copies;  // By storage.
  std::vector<Id> last_read(trace.storages.size(), kNone);
  for (Id id = 0; id < std::ssize(trace.ops); ++id) {
    const Op& op = trace.ops[id];
    const Call& call = trace.calls[op.call];
    const Context& context = trace.contexts[op.context];
    if (context.phase == Phase::kBackward || !context.agent.empty() || op.failed) {
      continue;
    }
    if (op.parent == kNone && op.compound && op.input_count > 0) {
      note_copies(trace, id, copies);
    }
    const auto inputs = trace.inputs(op);
    for (int position = 0; position < std::ssize(inputs); ++position) {
      const Id storage = storage_of(trace, inputs[position]);
      const bool written = std::ranges::binary_search(call.writes, position);
      const auto copy = written ? copies.find(storage) : copies.end();
      if (copy != copies.end() && copy->second.write == kNone &&
          id >= trace.ops[copy->second.op].end && call.kind != Call::Kind::kView) {
        copy->second.write = id;
      } else if (storage != kNone && !written && op.parent == kNone &&
                 call.kind != Call::Kind::kView) {
        last_read[storage] = id;
      }
    }
  }
  std::set<std::pair<std::string, int>> reported;
  for (const auto& [storage, copy] : copies) {
    if (copy.write == kNone) {
      continue;
    }
    // Changing a slice of an intermediate result, and going on with the slice, loses nothing.
    const bool original_used = last_read[storage_of(trace, copy.original)] > copy.write;
    const bool copy_used = last_read[storage] > copy.write;
    const bool ended = trace.ending == Trace::Ending::kFinished;
    const bool lost = (copy.implicit && original_used) ||
                      (ended && !copy_used && is_dropped(trace, copy, sources));
    const Location write = trace.location_of(trace.ops[copy.write]);
    if (lost && reported.emplace(write.file, write.range.begin.line).second) {
      findings.push_back(report(trace, copy, sources));
    }
  }
}

void find_lost_write(const Evidence& evidence, Findings& findings) {
  for (const Trace* trace : evidence.ranks()) {
    check_rank(*trace, evidence.sources(), findings);
  }
}

}  // namespace

const Rule kLostWrite{
    .name = "lost-write",
    .severity = Severity::kError,
    .summary = "an in-place write lands on a redistributed copy",
    .explanation = R"(A slice of a plain tensor is a view, and writing to it changes the tensor.
To slice a DTensor along a sharded dimension, torch first gathers it: the slice is a view of that
copy, and the write is lost with it. So is a write to the result of `full_tensor()` that nobody
keeps.)",
    .bad = R"py(
table = distribute_tensor(torch.ones(8, 4), mesh, [Shard(0)])
table[:3].zero_()
print(table.full_tensor())
)py",
    .good = R"py(
table = distribute_tensor(torch.ones(8, 4), mesh, [Shard(0)])
keep = distribute_tensor(torch.arange(8).view(8, 1) >= 3, mesh, [Shard(0)])
table.mul_(keep)
print(table.full_tensor())
)py",
    .is_silent_fault = true,
    .check = find_lost_write,
};

}  // namespace shardlens::rules
