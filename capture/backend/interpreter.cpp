#include "backend/interpreter.h"

#include <algorithm>
#include <utility>

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "backend/compare.h"

namespace shardlens::backend {

Interpreter::Interpreter(const Program& program, Devices devices, Probes& probes, bool noisy)
    : program_(program),
      devices_(devices),
      probes_(probes),
      noisy_(noisy),
      memory_(program.storages.size()),
      freed_after_(program.instructions.size()) {
  std::vector<bool> used_later(program.storages.size());
  for (std::size_t i = program.instructions.size(); i-- > 0;) {
    const Instruction& instruction = program.instructions[i];
    for (const auto* views : {&instruction.inputs, &instruction.outputs}) {
      for (const std::int64_t view : *views) {
        if (view < 0) continue;
        const std::int64_t storage = program.views.at(view).storage;
        if (!used_later.at(storage)) freed_after_[i].push_back(storage);
        used_later[storage] = true;
      }
    }
  }
}

const Collective* Interpreter::advance() {
  for (; next_ < program_.instructions.size(); resume()) {
    const Instruction& instruction = program_.instructions[next_];
    if (instruction.kind == Instruction::Kind::kCollective) {
      const Collective& collective = program_.collectives.at(instruction.index);
      if (collective.ranks.size() > 1) return &collective;
      carry_out(collective, {party()});
    } else if (instruction.kind == Instruction::Kind::kCall) {
      call(instruction);
    } else {
      const at::Tensor shown = tensor(instruction.inputs.at(0));
      probes_.post(instruction.index, shown.clone(c10::MemoryFormat::Contiguous));
    }
  }
  return nullptr;
}

Party Interpreter::party() {
  const Instruction& instruction = program_.instructions[next_];
  Party party;
  for (const std::int64_t view : instruction.inputs) {
    party.sends.push_back(tensor(view).clone(c10::MemoryFormat::Contiguous));
  }
  for (const std::int64_t view : instruction.outputs) party.receives.push_back(tensor(view));
  return party;
}

void Interpreter::resume() {
  for (const std::int64_t storage : freed_after_[next_++]) {
    if (memory_[storage]) bytes_ -= program_.storages[storage].bytes;
    memory_[storage] = {};
  }
}

void Interpreter::call(const Instruction& instruction) {
  const Call& call = program_.calls.at(instruction.index);
  try {
    std::vector<at::Tensor> inputs;
    for (const std::int64_t view : instruction.inputs) inputs.push_back(tensor(view));
    const std::vector<at::Tensor> results = invoke(call, inputs, devices_);
    for (std::size_t i = 0; i < instruction.outputs.size(); ++i) {
      if (instruction.outputs[i] < 0) continue;
      store(instruction.outputs[i], noisy_ ? disturb(results.at(i)) : results.at(i));
    }
  } catch (const Refusal& error) {
    TORCH_CHECK(false, call.name, " failed on rank ", rank(), ": ", error.what());
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    TORCH_CHECK(false, call.name, " failed on rank ", rank(), ": ", error.what_without_backtrace());
  }
}

at::Tensor Interpreter::tensor(std::int64_t view_id) {
  const View& view = program_.views[view_id];
  const Storage& storage = program_.storages[view.storage];
  const auto options = c10::TensorOptions(devices_.pick(storage.accelerated));
  if (!memory_[view.storage]) {
    const at::Tensor bytes = at::zeros({storage.bytes}, options.dtype(c10::kByte));
    if (storage.data.defined()) bytes.narrow(0, 0, storage.data.numel()).copy_(storage.data);
    hold(view.storage, bytes.storage());
  }
  at::Tensor result = at::empty({0}, options.dtype(view.dtype));
  result.set_(memory_[view.storage], view.offset, view.sizes, view.strides);
  result._set_conj(view.conjugate);
  result._set_neg(view.negative);
  return result;
}

void Interpreter::store(std::int64_t view_id, const at::Tensor& result) {
  const View& view = program_.views[view_id];
  const Storage& storage = program_.storages[view.storage];
  TORCH_CHECK(result.defined(), "a result is missing");
  TORCH_CHECK(result.sizes() == c10::IntArrayRef(view.sizes), "a result has the shape ",
              result.sizes(), " where ", c10::IntArrayRef(view.sizes), " was captured");
  const bool lies_as_captured =
      result.strides() == c10::IntArrayRef(view.strides) &&
      result.storage_offset() == view.offset && result.scalar_type() == view.dtype &&
      result.is_conj() == view.conjugate && result.is_neg() == view.negative &&
      result.device() == devices_.pick(storage.accelerated) &&
      std::cmp_greater_equal(result.storage().nbytes(), storage.bytes);
  if (lies_as_captured && !memory_[view.storage] && result.storage().use_count() == 1) {
    hold(view.storage, result.storage());
  } else {
    tensor(view_id).copy_(result);
  }
}

void Interpreter::hold(std::int64_t storage, c10::Storage memory) {
  memory_[storage] = std::move(memory);
  bytes_ += program_.storages[storage].bytes;
  peak_bytes_ = std::max(peak_bytes_, bytes_);
}

}  // namespace shardlens::backend
