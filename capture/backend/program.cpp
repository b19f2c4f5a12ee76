#include "backend/program.h"

namespace shardlens::backend {
namespace {

Storage read_storage(Message& message) {
  return {message.integer(), message.flag(), message.tensor()};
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

}  // namespace

Program read_program(Message& message) {
  return {message.integer(),       message.list(read_storage),    message.list(read_view),
          message.list(read_call), message.list(read_collective), message.list(read_instruction)};
}

}  // namespace shardlens::backend
