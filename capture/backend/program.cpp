#include "backend/program.h"

#include <algorithm>

namespace shardlens::backend {
namespace {

Storage read_storage(Message& message) {
  Storage storage{message.flag(), message.tensor()};
  if (storage.data.defined()) storage.bytes = storage.data.numel();
  return storage;
}

View read_view(Message& message) {
  return {message.integer(),  static_cast<c10::ScalarType>(message.integer()),
          message.integer(),  message.integers(),
          message.integers(), message.flag(),
          message.flag()};
}

Instruction read_instruction(Message& message) {
  return {static_cast<Instruction::Kind>(message.integer()), message.integer(), message.integers(),
          message.integers()};
}

/// Up to its last element.
std::int64_t bytes_of(const View& view) {
  std::int64_t last = view.offset;
  for (std::size_t dim = 0; dim < view.sizes.size(); ++dim) {
    if (view.sizes[dim] == 0) return 0;
    last += (view.sizes[dim] - 1) * view.strides[dim];
  }
  return (last + 1) * static_cast<std::int64_t>(c10::elementSize(view.dtype));
}

}  // namespace

Program read_program(Message& message) {
  Program program{
      message.integer(),       message.list(read_storage),    message.list(read_view),
      message.list(read_call), message.list(read_collective), message.list(read_instruction)};
  for (const View& view : program.views) {
    std::int64_t& bytes = program.storages.at(view.storage).bytes;
    bytes = std::max(bytes, bytes_of(view));
  }
  return program;
}

}  // namespace shardlens::backend
