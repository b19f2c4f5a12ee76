#include "server/features/rank_costs.h"

#include "server/analysis/estimate/estimate.h"
#include "server/analysis/evidence.h"

namespace shardlens {

Analysis measure_rank(const Trace& trace, const Settings& settings) {
  const StepParts parts(trace);
  Analysis analysis{.collectives = summarize_collectives(trace, parts),
                    .memory = measure_memory(trace)};
  analysis.cost = estimate_cost(analysis.collectives, parts.steps, settings);
  return analysis;
}

std::shared_ptr<const Estimate> estimate_of(const Capture& capture, const Settings& settings) {
  return estimate_step(Evidence(capture, settings));
}

}  // namespace shardlens
