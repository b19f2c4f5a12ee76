#pragma once

#include <cstdint>
#include <vector>

#include <ATen/core/Tensor.h>

#include "backend/exchange.h"
#include "backend/probes.h"
#include "backend/program.h"

namespace shardlens::backend {

/// Runs one rank's program, from collective to collective. A storage exists from the first
/// instruction that uses it to the last one. `program` and `probes` must outlive the interpreter.
class Interpreter {
 public:
  /// With `noisy`, each result is disturbed by about as much as rounding may disturb it.
  Interpreter(const Program& program, Devices devices, Probes& probes, bool noisy);

  /// Runs to the next collective with other ranks and returns it; null when the program has ended.
  const Collective* advance();
  /// This rank's side of the collective at which it stands. The `sends` are copies.
  Party party();
  /// Goes past that collective, once the party's `receives` are filled.
  void resume();

  [[nodiscard]] std::int64_t rank() const { return program_.rank; }
  /// The most memory that the storages have taken at once.
  [[nodiscard]] std::int64_t peak_bytes() const { return peak_bytes_; }

 private:
  void call(const Instruction& instruction);
  at::Tensor tensor(std::int64_t view);
  void store(std::int64_t view, const at::Tensor& result);
  void hold(std::int64_t storage, c10::Storage memory);

  const Program& program_;
  Devices devices_;
  Probes& probes_;
  bool noisy_;
  std::vector<c10::Storage> memory_;
  std::vector<std::vector<std::int64_t>> freed_after_;  ///< Storages, for each instruction.
  std::size_t next_ = 0;
  std::int64_t bytes_ = 0;
  std::int64_t peak_bytes_ = 0;
};

}  // namespace shardlens::backend
