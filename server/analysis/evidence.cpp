#include "server/analysis/evidence.h"

#include <algorithm>
#include <map>
#include <optional>

#include "server/analysis/failures.h"
#include "server/analysis/lost_features.h"
#include "server/analysis/memory.h"
#include "server/analysis/sources.h"
#include "server/analysis/suppressions.h"
#include "server/analysis/variance/variance.h"

namespace shardlens {

struct Evidence::Derived {
  explicit Derived(const Capture& capture) : sources(capture), suppressions(sources) {}

  Sources sources;
  Suppressions suppressions;
  std::optional<Variance> variance;
  std::optional<std::vector<Failure>> failures;
  std::map<const Trace*, Memory> memory;
};

Evidence::Evidence(const Capture& capture, const Settings& settings)
    : capture_(capture), settings_(settings), derived_(std::make_unique<Derived>(capture)) {
  for (const auto& [rank, trace] : capture.ranks) {
    if (trace) {
      ranks_.push_back(trace.get());
    }
  }
}

Evidence::~Evidence() = default;

const Sources& Evidence::sources() const { return derived_->sources; }

Suppressions& Evidence::suppressions() const { return derived_->suppressions; }

const Variance& Evidence::variance() const {
  if (!derived_->variance) {
    derived_->variance = analyze_variance(ranks_, sources());
  }
  return *derived_->variance;
}

const std::vector<Failure>& Evidence::failures() const {
  if (!derived_->failures) {
    derived_->failures = classify_failures(*this);
  }
  return *derived_->failures;
}

const Memory& Evidence::memory(const Trace& trace) const {
  const auto [entry, fresh] = derived_->memory.try_emplace(&trace);
  if (fresh) {
    entry->second = measure_memory(trace);
  }
  return entry->second;
}

bool Evidence::all_ranks_ended() const {
  return (capture_.finished || capture_.dynamo || std::ssize(ranks_) == capture_.world_size) &&
         std::ranges::count(ranks_, Trace::Ending::kNotYet, &Trace::ending) == 0;
}

bool Evidence::complete() const {
  const auto cut_short = [](const Trace* trace) {
    return trace != nullptr &&
           (trace->ending == Trace::Ending::kNotYet || trace->ending == Trace::Ending::kStopped ||
            trace->has_fact("limit"));
  };
  return capture_.finished && capture_.failures.empty() &&
         std::ranges::none_of(lost_features(capture_), &LostFeature::essential) &&
         std::ranges::none_of(ranks_, cut_short) && !cut_short(capture_.validation.get()) &&
         std::ranges::count(failures(), Failure::Kind::kArtefact, &Failure::kind) == 0;
}

}  // namespace shardlens
