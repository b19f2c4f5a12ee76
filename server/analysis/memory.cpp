#include "server/analysis/memory.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <map>
#include <set>
#include <string_view>
#include <tuple>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "server/analysis/cost.h"
#include "server/trace/notation.h"

namespace shardlens {
namespace {

constexpr Id kTimelineSamples = 400;

constexpr std::array<std::string_view, kMemoryParts.size()> kPartNames = {
    "parameters", "gradients", "optimizer state", "activations", "buffers"};

MemoryPart part_of(Role::Kind kind) {
  switch (kind) {
    case Role::Kind::kParameter:
    case Role::Kind::kBuffer:
      return &MemoryUse::parameters;
    case Role::Kind::kGradient:
      return &MemoryUse::gradients;
    case Role::Kind::kOptimizerState:
      return &MemoryUse::optimizer;
    default:
      return nullptr;
  }
}

/// A run without a GPU trains in host memory, so there that is what counts.
bool counts_host_memory(const Trace& trace) {
  return std::ranges::all_of(trace.storages, &Storage::on_host);
}

bool is_copy(const Call& call) {
  static const std::set<std::string_view> copies = {"aten._to_copy.default", "aten.clone.default",
                                                    "aten.cat.default", "aten.stack.default"};
  return call.collective || copies.contains(call.name);
}

/// A copy of weights or of gradients counts as those, and so does what is cast to a gradient.
void classify_results(const Trace& trace, const Op& op, std::vector<MemoryPart>& parts) {
  const auto part_at = [&](Id value) {
    const Id storage = trace.values[value].storage;
    return storage == kNone ? nullptr : parts[storage];
  };
  const auto claim = [&](Id value, MemoryPart part) {
    if (part_at(value) == &MemoryUse::activations) {
      parts[trace.values[value].storage] = part;
    }
  };
  const Call& call = trace.calls[op.call];
  const Context& context = trace.contexts[op.context];
  const auto inputs = trace.inputs(op);
  const auto copies = [&](MemoryPart part) {
    return !inputs.empty() && is_copy(call) &&
           std::ranges::all_of(inputs, [&](Id value) { return part_at(value) == part; });
  };
  for (const Id output : trace.outputs(op)) {
    const Id storage = trace.values[output].storage;
    if (storage == kNone || trace.storages[storage].before != &op - trace.ops.data()) {
      continue;
    }
    if (parts[storage] == &MemoryUse::gradients && inputs.size() == 1 && is_copy(call)) {
      claim(inputs.front(), &MemoryUse::gradients);
    } else if (context.phase != Phase::kSetup && copies(&MemoryUse::parameters)) {
      claim(output, &MemoryUse::parameters);
    } else if (copies(&MemoryUse::gradients)) {
      claim(output, &MemoryUse::gradients);
    } else if (context.agent == "fsdp" || context.agent == "ddp") {
      // They also move and cast a module's inputs.
      claim(output,
            copies(&MemoryUse::activations) ? &MemoryUse::activations : &MemoryUse::buffers);
    } else if (context.phase == Phase::kOptimizer && std::ranges::any_of(inputs, [&](Id value) {
                 return part_at(value) != &MemoryUse::activations;
               })) {
      claim(output, &MemoryUse::buffers);
    }
  }
}

/// Replays allocations and frees, op by op.
class Heap {
 public:
  Heap(const Trace& trace, const std::vector<MemoryPart>& parts)
      : trace_(trace), parts_(parts), sizes_(trace.storages.size()) {
    // The first step makes the optimizer's state at its end; every later one starts with it.
    const bool has_one_step = count_steps(trace) == 1;
    for (Id storage = 0; has_one_step && storage < std::ssize(parts_); ++storage) {
      if (parts_[storage] == &MemoryUse::optimizer) {
        resize(storage, trace_.storages[storage].bytes);
      }
    }
  }

  /// Goes on to the moment when `op` has its results and has freed nothing yet.
  void advance(Id op) {
    for (; allocated_ < trace_.storages.size() && trace_.storages[allocated_].before <= op;
         ++allocated_) {
      resize(static_cast<Id>(allocated_), trace_.storages[allocated_].bytes);
    }
    const auto& changes = trace_.storage_changes;
    for (; changed_ < changes.size() && changes[changed_].before <= op; ++changed_) {
      resize(changes[changed_].storage, changes[changed_].bytes);
    }
  }

  [[nodiscard]] const MemoryUse& use() const { return use_; }
  [[nodiscard]] std::int64_t bytes_of(Id storage) const { return sizes_[storage]; }
  [[nodiscard]] std::int64_t activation_bytes(Id storage) const {
    return parts_[storage] == &MemoryUse::activations ? sizes_[storage] : 0;
  }

 private:
  void resize(Id storage, std::int64_t bytes) {
    if (parts_[storage] != nullptr) {
      use_.*parts_[storage] += bytes - std::exchange(sizes_[storage], bytes);
    }
  }

  const Trace& trace_;
  const std::vector<MemoryPart>& parts_;
  std::vector<std::int64_t> sizes_;
  MemoryUse use_;
  std::size_t allocated_ = 0;
  std::size_t changed_ = 0;
};

void charge(const Trace& trace, Id module, MemoryPart part, std::int64_t bytes, Memory& memory) {
  for (; module != kNone; module = trace.modules[module].parent) {
    memory.modules[module].*part += bytes;
  }
}

void charge_activations(const Trace& trace, const Heap& heap, Memory& memory) {
  std::vector<bool> charged(trace.storages.size());
  for (const Value& value : trace.values) {
    if (value.storage == kNone || value.producer == kNone || charged[value.storage]) {
      continue;
    }
    charged[value.storage] = true;
    const Context& context = trace.contexts[trace.ops[value.producer].context];
    if (context.phase == Phase::kForward && heap.activation_bytes(value.storage) > 0) {
      charge(trace, context.module, &MemoryUse::activations, heap.activation_bytes(value.storage),
             memory);
    }
  }
}

/// A parameter may be seen whole, sharded and gathered again, and has a new gradient in each step.
/// What stays is the smallest of them. An optimizer keeps several tensors under one name.
void charge_state(const Trace& trace, Memory& memory) {
  std::map<std::tuple<Id, Role::Kind, std::string_view, Id>, std::int64_t> smallest;
  const bool counts_host = counts_host_memory(trace);
  for (const Role& role : trace.roles) {
    const Value& value = trace.values[role.value];
    const bool on_host = value.storage != kNone && trace.storages[value.storage].on_host;
    if (part_of(role.kind) == nullptr || value.meta || (on_host && !counts_host)) {
      continue;
    }
    const std::int64_t bytes =
        trace.type_of(value.local == kNone ? role.value : value.local).bytes();
    const Id tensor = role.kind == Role::Kind::kOptimizerState ? role.value : kNone;
    std::int64_t& known =
        smallest.try_emplace({role.module, role.kind, role.name, tensor}, bytes).first->second;
    known = std::min(known, bytes);
  }
  for (const auto& [key, bytes] : smallest) {
    charge(trace, std::get<0>(key), part_of(std::get<1>(key)), bytes, memory);
  }
}

}  // namespace

Memory measure_memory(const Trace& trace) {
  Memory memory;
  memory.modules.resize(trace.modules.size());
  const auto phase_of = [&](Id op) { return trace.contexts[trace.ops[op].context].phase; };
  const auto count = static_cast<Id>(trace.ops.size());
  const auto first_in = [&](Phase phase) {
    Id op = 0;
    while (op < count && phase_of(op) != phase) {
      ++op;
    }
    return op;
  };
  // Set-up often builds the whole model on the host, which says nothing about the device.
  const Id forward = first_in(Phase::kForward);
  const Id first = forward == count ? 0 : forward;
  const Id turn = std::min(first_in(Phase::kBackward), count - 1);
  const Id stretch = ((count - first) / kTimelineSamples) + 1;

  const std::vector<MemoryPart> parts = classify_storages(trace);
  Heap heap(trace, parts);
  for (Id op = 0; op < count; ++op) {
    heap.advance(op);
    if (op == turn) {
      charge_activations(trace, heap, memory);
    }
    if (op < first) {
      continue;
    }
    const MemorySample sample{op, phase_of(op), heap.use()};
    if ((op - first) % stretch == 0) {
      memory.timeline.push_back(sample);
    } else if (sample.use.total() > memory.timeline.back().use.total()) {
      memory.timeline.back() = sample;
    }
  }
  if (!memory.timeline.empty()) {
    memory.peak = *std::ranges::max_element(
        memory.timeline, {}, [](const MemorySample& sample) { return sample.use.total(); });
    memory.peak_location = trace.location_of(trace.ops[memory.peak.op]);
  }
  charge_state(trace, memory);
  return memory;
}

std::vector<MemoryPart> classify_storages(const Trace& trace) {
  std::vector<MemoryPart> parts(trace.storages.size(), &MemoryUse::activations);
  const auto assign = [&](Id value, MemoryPart part) {
    if (const Id storage = trace.values[value].storage; storage != kNone) {
      parts[storage] = part;
    }
  };
  std::set<Id> parameters;
  for (const Role& role : trace.roles) {
    if (role.kind == Role::Kind::kParameter) {
      parameters.insert(role.value);
    }
  }
  for (const Gradient& gradient : trace.gradients) {
    if (parameters.contains(gradient.value)) {
      assign(gradient.gradient, &MemoryUse::gradients);
    }
  }
  for (const Role& role : trace.roles) {
    if (const MemoryPart part = part_of(role.kind)) {
      assign(role.value, part);
    }
  }
  for (const Op& op : trace.ops) {
    if (!op.compound) {
      classify_results(trace, op, parts);
    }
  }
  for (Id value = 0; value < std::ssize(trace.values); ++value) {
    if (trace.values[value].meta) {
      assign(value, nullptr);
    }
  }
  if (!counts_host_memory(trace)) {
    for (std::size_t storage = 0; storage < parts.size(); ++storage) {
      parts[storage] = trace.storages[storage].on_host ? nullptr : parts[storage];
    }
  }
  return parts;
}

std::vector<LiveTensor> tensors_at(const Trace& trace, Id op) {
  const std::vector<MemoryPart> parts = classify_storages(trace);
  Heap heap(trace, parts);
  heap.advance(op);
  std::vector<LiveTensor> tensors;
  std::vector<Id> positions(trace.storages.size(), kNone);
  for (Id value = 0; value < std::ssize(trace.values); ++value) {
    const Id storage = trace.values[value].storage;
    if (storage == kNone || heap.bytes_of(storage) == 0 || positions[storage] != kNone) {
      continue;
    }
    positions[storage] = static_cast<Id>(tensors.size());
    const Id maker =
        std::min(trace.storages[storage].before, static_cast<Id>(trace.ops.size()) - 1);
    const Context& made = trace.contexts[trace.ops[maker].context];
    tensors.push_back({value, parts[storage], heap.bytes_of(storage), made.frame, made.module});
  }
  for (const Role& role : trace.roles) {
    const Id storage = trace.values[role.value].storage;
    if (part_of(role.kind) != nullptr && storage != kNone && positions[storage] != kNone) {
      tensors[positions[storage]].module = role.module;
    }
  }
  return tensors;
}

std::string_view spell(MemoryPart part) {
  const auto* const found = std::ranges::find(kMemoryParts, part);
  return found == kMemoryParts.end() ? "" : kPartNames.at(found - kMemoryParts.begin());
}

std::string spell_parts(const MemoryUse& use) {
  std::vector<std::string> parts;
  for (const MemoryPart part : kMemoryParts) {
    if (use.*part > 0) {
      parts.push_back(fmt::format("{} {}", spell(part), spell_bytes(use.*part)));
    }
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace shardlens
