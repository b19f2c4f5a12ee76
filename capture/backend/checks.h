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

// `server/analysis/validation/backend.h` documents these three.

struct Operand {
  std::vector<Axis> axes;
  std::vector<Probe> probes;
  std::int64_t source = -1;
  bool declared = true;
};

struct Check {
  std::optional<Call> call;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  double epsilon = 0;
};

struct Measurement {
  enum class Obstacle : std::uint8_t {
    kNone,
    kUndeclaredDiffers,
    kUndecided,
    kOtherShape,
    kRefused,
  };

  std::int64_t replicated_values = 0;
  double replica_error = 0;
  std::optional<UnequalReplicas> unequal;
  std::optional<Comparison> result;
  std::int64_t operand = -1;
  Obstacle obstacle = Obstacle::kNone;
  std::string refusal;
};

Check read_check(Message& message);

/// Measures each check as soon as all its probes have come, and then lets go of their values.
class Checks final : public Probes {
 public:
  Checks(std::vector<Check> checks, const std::vector<Probe>& kept, Devices devices);

  void post(Probe probe, at::Tensor value) override;

  /// One for each check. Throws unless all probes have come.
  [[nodiscard]] const std::vector<Measurement>& measurements() const;
  /// The value of a kept probe; undefined if it never came.
  [[nodiscard]] const at::Tensor& value(Probe probe) const { return kept_.at(probe); }

 private:
  [[nodiscard]] Measurement measure(const Check& check) const;

  std::vector<Check> checks_;
  Devices devices_;
  std::vector<Measurement> measurements_;
  std::vector<std::vector<Probe>> needs_;  ///< For each check.
  std::vector<std::size_t> missing_;
  std::map<Probe, std::size_t> check_of_;
  std::map<Probe, at::Tensor> posted_;
  std::map<Probe, at::Tensor> kept_;
};

}  // namespace shardlens::backend
