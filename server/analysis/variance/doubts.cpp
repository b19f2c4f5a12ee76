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
  if (doubt != kNone && !(event == Event::kOverwritten && happened(doubt, Event::kUsed))) {
    suspicions_[root(doubt)].events |= bit(event);
  }
}

void Doubts::note_exchange_through_python() {
  exchanged_through_python_ = static_cast<Id>(suspicions_.size());
}

std::vector<Contradiction> Doubts::remaining(bool whole_run, bool whole_loops) {
  const auto stands = [&](Id doubt) {
    const bool alone = whole_run && !happened(doubt, Event::kExchanged);
    switch (suspicions_[doubt].contradiction.kind) {
      case Contradiction::Kind::kReplicaDiffers:
      case Contradiction::Kind::kPendingReplicated:
        return !happened(doubt, Event::kOverwritten) &&
               (whole_run || happened(doubt, Event::kUsed));
      case Contradiction::Kind::kGradientDiffers:
      case Contradiction::Kind::kParameterDiffers:
        // A loop that was left early may have been accumulating gradients.
        return alone && (whole_loops || happened(doubt, Event::kStepped));
      case Contradiction::Kind::kPendingRead:
        return alone && doubt >= exchanged_through_python_;
      case Contradiction::Kind::kPendingNonlinear:
        return alone;
      case Contradiction::Kind::kFullTermSummed:
      case Contradiction::Kind::kSummedAgain:
        return whole_run && !happened(doubt, Event::kAveraged);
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
