#pragma once

#include <cstdint>
#include <vector>

#include "server/trace/trace.h"

namespace shardlens {

/// Which ops of a trace make the training steps that are reported, and in which phase.
class StepParts {
 public:
  enum class Part : std::uint8_t {
    kSetUp,   ///< Also an evaluation or a probe before the loop ends: the step does not use it.
    kWarmUp,  ///< A first iteration that a second one takes the place of.
    kStep,
    kAfterLoop,
  };

  explicit StepParts(const Trace& trace);

  [[nodiscard]] Part part_of(Id op) const { return parts_[op]; }
  [[nodiscard]] bool is_in_step(Id op) const { return parts_[op] == Part::kStep; }
  /// That of its context, but a collective has the phase of the data that it carries.
  [[nodiscard]] Phase phase_of(Id op) const { return phases_[op]; }

  Id begin = 0;  ///< The steps lie among the ops from here up to `end`.
  Id end = 0;
  int first_step = 0;  ///< As `Context::step` counts.
  int steps = 1;

 private:
  void find_extent(const Trace& trace);
  void set_unused_calls_aside(const Trace& trace);
  void follow_gradients(const Trace& trace);
  void follow_messages(const Trace& trace);

  std::vector<Part> parts_;
  std::vector<Phase> phases_;
};

/// The first op after the training loop; the number of ops if no loop was seen to end.
Id end_of_training(const Trace& trace);

/// How many training steps ran, wholly or in part, a warm-up included; at least 1.
int count_steps(const Trace& trace);

}  // namespace shardlens
