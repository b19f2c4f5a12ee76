#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "backend/assemble.h"
#include "backend/call.h"
#include "backend/compare.h"
#include "backend/probes.h"

namespace shardlens::backend {

/// A DTensor at one moment.
struct Operand {
  std::vector<Axis> axes;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> probes;  ///< One for each of the check's ranks.
  /// What an output must equal: a position in the inputs (after the call, which may write to them)
  /// followed by the call's results. With -1, only its replicas are compared.
  std::int64_t source = -1;
  /// False for an input that nobody declared equal on all ranks, such as a plain scalar.
  bool declared = true;
};

/// One op on DTensors, or one boundary, on all the ranks of its mesh.
struct Check {
  std::vector<std::int64_t> ranks;  ///< In the mesh's order.
  std::optional<Call> call;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  double epsilon = 0;  ///< Of arithmetic coarser than the dtypes tell, such as TF32.
};

struct Verdict {
  /// The first oracle: values that are declared replicated are equal on all ranks.
  std::int64_t replicated_values = 0;
  double replica_error = 0;
  std::optional<UnequalReplicas> unequal;
  /// The second: the reassembled results equal the op on the reassembled inputs. It is the worst
  /// result's comparison, and absent when there was none.
  std::optional<Comparison> result;
  /// The one that failed, as a position in the inputs followed by the outputs.
  std::int64_t operand = -1;
  std::string obstacle;  ///< Why the check could not be finished.
};

Check read_check(Message& message);

/// Judges each check as soon as all its probes have come, and then lets go of their values.
class Oracles final : public Probes {
 public:
  Oracles(std::vector<Check> checks, const std::vector<Probe>& kept, Devices devices);

  [[nodiscard]] bool wants(Probe probe) const override;
  void post(Probe probe, at::Tensor value) override;

  /// One for each check.
  [[nodiscard]] const std::vector<Verdict>& verdicts() const { return verdicts_; }
  /// The value of a kept probe; undefined if it never came.
  [[nodiscard]] const at::Tensor& value(Probe probe) const { return kept_.at(probe); }

 private:
  void judge(const Check& check, Verdict& verdict);
  Assembled gather(const Check& check, const Operand& operand) const;

  std::vector<Check> checks_;
  Devices devices_;
  std::vector<Verdict> verdicts_;
  std::vector<std::vector<Probe>> needs_;  ///< For each check.
  std::vector<std::size_t> missing_;
  std::map<Probe, std::size_t> check_of_;
  std::map<Probe, at::Tensor> posted_;
  std::map<Probe, at::Tensor> kept_;
};

}  // namespace shardlens::backend
