#include "server/analysis/variance/doubts.h"

#include <utility>

namespace shardlens::variance {
namespace {

unsigned bit(Doubts::Event event) { return 1U << static_cast<unsigned>(event); }

}  // namespace

Id Doubts::raise(Contradiction contradiction) {
  const auto doubt = static_cast<Id>(suspicions_.size());
  suspicions_.push_back({std::move(contradiction), doubt});
  return doubt;
}

Id Doubts::join(Id first, Id second) {
  if (first == kNone || second == kNone) {
    return first == kNone ? second : first;
  }
  first = root(first);
  second = root(second);
  suspicions_[second].parent = first;
  suspicions_[first].events |= suspicions_[second].events;
  return first;
}

void Doubts::note(Id doubt, Event event) {
  if (doubt == kNone) {
    return;
  }
  const bool too_late = (event == Event::kOverwritten && happened(doubt, Event::kUsed)) ||
                        (event == Event::kSent && happened(doubt, Event::kStepped));
  suspicions_[root(doubt)].events |= too_late ? 0 : bit(event);
}

void Doubts::note_exchange_through_python() {
  exchanged_through_python_ = static_cast<Id>(suspicions_.size());
}

std::vector<Contradiction> Doubts::remaining(Coverage coverage) {
  const auto stands = [&](Id doubt) {
    const Contradiction& contradiction = suspicions_[doubt].contradiction;
    const bool alone =
        coverage.ended && !happened(doubt, Event::kReduced) && !happened(doubt, Event::kSent);
    const bool stepped = happened(doubt, Event::kStepped);
    switch (contradiction.kind) {
      case Contradiction::Kind::kReplicaDiffers:
      case Contradiction::Kind::kPendingDeclared:
        return !happened(doubt, Event::kOverwritten) &&
               (coverage.ended || happened(doubt, Event::kUsed));
      case Contradiction::Kind::kParameterDiffers:
        // A gradient from a rank's own data is a fault only once it trains a replica.
        if (contradiction.state.guessed()) {
          return alone && stepped && !coverage.may_average_parameters;
        }
        [[fallthrough]];
      case Contradiction::Kind::kGradientDiffers:
        // A loop that was left early may have been accumulating gradients.
        return alone && (coverage.whole_loops || stepped);
      case Contradiction::Kind::kPendingRead:
        return alone && doubt >= exchanged_through_python_;
      case Contradiction::Kind::kPendingNonlinear:
        return alone;
      case Contradiction::Kind::kFullTermSummed:
      case Contradiction::Kind::kSummedAgain:
        return coverage.ended && !happened(doubt, Event::kAveraged);
      case Contradiction::Kind::kUpdateDiffers:
      case Contradiction::Kind::kEqualGradientsReduced:
      case Contradiction::Kind::kShardAsWhole:
      case Contradiction::Kind::kDecidesAlone:
        return coverage.ended;
    }
    return false;
  };
  std::vector<Contradiction> contradictions;
  for (Id doubt = 0; doubt < std::ssize(suspicions_); ++doubt) {
    if (stands(doubt)) {
      contradictions.push_back(suspicions_[doubt].contradiction);
    }
  }
  return contradictions;
}

Id Doubts::root(Id doubt) {
  while (suspicions_[doubt].parent != doubt) {
    doubt = suspicions_[doubt].parent = suspicions_[suspicions_[doubt].parent].parent;
  }
  return doubt;
}

bool Doubts::happened(Id doubt, Event event) {
  return (suspicions_[root(doubt)].events & bit(event)) != 0;
}

}  // namespace shardlens::variance
