#include "server/analysis/trained_parameters.h"

#include <set>
#include <vector>

namespace shardlens {

std::map<std::string, Id> trained_parameters(const Trace& trace) {
  std::set<std::string> names;
  for (const Role& role : trace.roles) {
    if (role.kind == Role::Kind::kGradient) names.insert(role.name);
  }
  std::map<std::string, Id> trained;
  for (const Role& role : trace.roles) {
    if (role.kind == Role::Kind::kParameter && names.contains(role.name)) {
      trained.emplace(role.name, role.value);
    }
  }
  return trained;
}

std::map<Id, std::string> find_first_draws(const Trace& trace) {
  std::map<Id, std::string> by_op;
  for (const Digest& digest : trace.digests) {
    if (digest.of_random_state) {
      by_op[digest.before - 1] = digest.hash;
    }
  }
  std::map<Id, std::string> draws;
  for (Id id = 0; id < std::ssize(trace.ops); ++id) {
    const Op& op = trace.ops[id];
    const Call& call = trace.calls[op.call];
    const auto storage_of = [&](Id value) { return trace.values[value].storage; };
    if (op.compound || call.kind == Call::Kind::kView) {
      continue;
    }
    const bool is_update = trace.contexts[op.context].phase == Phase::kOptimizer &&
                           !call.collective && call.name != "aten.copy_.default" &&
                           call.name != "aten._foreach_copy_.default";
    for (const int position : is_update ? std::vector<int>() : call.writes) {
      draws.erase(storage_of(trace.inputs(op)[position]));
    }
    if (const auto drawn = by_op.find(id); drawn != by_op.end() && op.output_count == 1) {
      draws[storage_of(trace.outputs(op)[0])] = drawn->second;
    } else if (call.name == "aten._to_copy.default" && op.output_count == 1 &&
               draws.contains(storage_of(trace.inputs(op)[0]))) {
      draws[storage_of(trace.outputs(op)[0])] = draws[storage_of(trace.inputs(op)[0])];
    }
  }
  return draws;
}

}  // namespace shardlens
