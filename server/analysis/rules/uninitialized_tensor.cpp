#include <algorithm>
#include <cstddef>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/wording.h"

namespace shardlens::rules {
namespace {

/// The parameters and buffers that one call has allocated, and that nothing wrote before their use.
struct Unwritten {
  std::vector<Id> values;
  Id first_read = kNone;
};

/// By storage, a value that has the name of the parameter or buffer that it holds.
std::vector<Id> find_state(const Trace& trace) {
  std::vector<Id> state(trace.storages.size(), kNone);
  for (const Role& role : trace.roles) {
    const Id storage = trace.values[role.value].storage;
    const bool is_state = role.kind == Role::Kind::kParameter || role.kind == Role::Kind::kBuffer;
    if (is_state && storage != kNone && state[storage] == kNone) {
      state[storage] = role.value;
    }
  }
  return state;
}

bool only_copies(const Call& call) {
  return call.name == "aten._to_copy.default" || call.name == "aten.clone.default";
}

/// NumPy, and an operator that is not torch's, may write without saying so.
bool may_write_unseen(const Call& call) {
  return call.name == "python.numpy" ||
         (call.kind == Call::Kind::kCompute && !call.name.starts_with("aten.") &&
          !call.name.starts_with("fsdp."));
}

std::map<Location, Unwritten> find_unwritten(const Trace& trace) {
  const std::vector<Id> state = find_state(trace);
  std::vector<Id> allocations(trace.storages.size(), kNone);  // Of those that are still unwritten.
  Id nowhere = kNone;
  const auto allocation_of = [&](Id value) -> Id& {
    const Id storage = trace.values[value].storage;
    return storage == kNone ? (nowhere = kNone) : allocations[storage];
  };
  std::map<Location, Unwritten> found;
  for (Id id = 0; id < std::ssize(trace.ops); ++id) {
    const Op& op = trace.ops[id];
    const Call& call = trace.calls[op.call];
    const Context& context = trace.contexts[op.context];
    // DDP gives every rank what the first one has, so it initializes nothing there.
    if (op.compound || op.failed || call.kind == Call::Kind::kView ||
        (context.agent == "ddp" && trace.rank == 0)) {
      continue;
    }
    const auto inputs = trace.inputs(op);
    const bool reads = call.kind == Call::Kind::kCompute && context.phase == Phase::kForward &&
                       context.module != kNone && context.agent != "ddp";
    for (int position = 0; position < std::ssize(inputs); ++position) {
      Id& allocation = allocation_of(inputs[position]);
      if (std::ranges::binary_search(call.writes, position) || may_write_unseen(call)) {
        allocation = kNone;
      } else if (allocation != kNone && reads && trace.type_of(inputs[position]).elements() > 0 &&
                 state[trace.values[inputs[position]].storage] != kNone) {
        Unwritten& entry = found[trace.location_of(trace.ops[std::exchange(allocation, kNone)])];
        entry.values.push_back(state[trace.values[inputs[position]].storage]);
        entry.first_read = entry.first_read == kNone ? id : entry.first_read;
      }
    }
    if (op.output_count != 1 || !context.agent.empty()) {
      continue;
    }
    if (call.kind == Call::Kind::kFactory && call.name.find("empty") != std::string::npos) {
      allocation_of(trace.outputs(op)[0]) = id;
    } else if (only_copies(call) && !inputs.empty()) {
      const Id inherited = allocation_of(inputs[0]);
      allocation_of(trace.outputs(op)[0]) = inherited;
    }
  }
  return found;
}

void find_uninitialized_tensor(const Evidence& evidence, Findings& findings) {
  for (const Trace* trace : evidence.ranks()) {
    for (const auto& [location, unwritten] : find_unwritten(*trace)) {
      const std::size_t count = unwritten.values.size();
      Diagnostic diagnostic{
          .message = fmt::format("{} {} read before anything wrote {}",
                                 list_names(*trace, evidence.sources(), unwritten.values),
                                 count == 1 ? "is" : "are", count == 1 ? "it" : "them"),
          .location = location,
          .label = "this allocates memory, and leaves in it whatever was there",
          .help = {"initialize or load it after this line; a buffer with `persistent=False` is in "
                   "no checkpoint, and must be computed again"},
          .ranks = {trace->rank}};
      relate(diagnostic, trace->location_of(trace->ops[unwritten.first_read]), "first read here");
      findings.push_back(std::move(diagnostic));
    }
  }
}

}  // namespace

const Rule kUninitializedTensor{
    .name = "uninitialized-tensor",
    .severity = Severity::kWarning,
    .summary = "a parameter or buffer is read before anything wrote it",
    .explanation = R"(`to_empty` and `torch.empty` give memory that holds whatever was there
before. That is often zeros in a small run, and garbage in a large one. The usual victim is a buffer
that the constructor computed on the meta device, such as rotary frequencies: no checkpoint holds it,
and `reset_parameters` does not know it.

A tensor counts as written once any part of it is.)",
    .bad = R"py(
with torch.device("meta"):
    model = nn.Linear(8, 8)
model.to_empty(device="cpu")
nn.init.ones_(model.weight)
y = model(torch.ones(4, 8))
)py",
    .good = R"py(
with torch.device("meta"):
    model = nn.Linear(8, 8)
model.to_empty(device="cpu")
model.reset_parameters()
y = model(torch.ones(4, 8))
)py",
    .is_silent_fault = true,
    .check = find_uninitialized_tensor,
};

}  // namespace shardlens::rules
