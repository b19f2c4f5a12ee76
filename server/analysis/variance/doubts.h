#pragma once

#include <cstdint>
#include <vector>

#include "server/analysis/variance/variance.h"

namespace shardlens::variance {

/// Contradictions that later code may still put right: a gradient is summed by hand after backward,
/// a repeated sum is divided again. A doubt travels with the tensors that derive from the suspect
/// one, and collects what happens to them. Doubts that meet in one tensor share their fate.
class Doubts {
 public:
  enum class Event : std::uint8_t {
    kReduced,      ///< It went into a reduction over the axis.
    kSent,         ///< It went into another collective there, before it changed a parameter.
    kAveraged,     ///< It was divided by the number of ranks, or may have been.
    kStepped,      ///< It changed a parameter.
    kUsed,         ///< Something was computed from it.
    kOverwritten,  ///< It got new numbers before that.
  };

  /// Returns the doubt to put on the suspect tensor.
  Id raise(Contradiction contradiction);
  /// The doubt of a tensor that derives from tensors with these; each may be kNone.
  Id join(Id first, Id second);
  /// Does nothing for kNone.
  void note(Id doubt, Event event);
  /// Numbers that Python held went into a collective: they may be those of any tensor so far.
  void note_exchange_through_python();

  /// How much of the script the run has shown.
  struct Coverage {
    bool ended = false;
    bool whole_loops = false;             ///< It left no loop early.
    bool may_average_parameters = false;  ///< In code that it did not reach.
  };

  /// Those that nothing put right.
  [[nodiscard]] std::vector<Contradiction> remaining(Coverage coverage);

 private:
  struct Suspicion {
    Contradiction contradiction;
    Id parent = kNone;
    unsigned events = 0;
  };

  Id root(Id doubt);
  bool happened(Id doubt, Event event);

  std::vector<Suspicion> suspicions_;
  Id exchanged_through_python_ = 0;  ///< How many suspicions had been raised by then.
};

}  // namespace shardlens::variance
