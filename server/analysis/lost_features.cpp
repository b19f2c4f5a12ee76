#include "server/analysis/lost_features.h"

#include <algorithm>

namespace shardlens {

std::vector<LostFeature> lost_features(const Capture& capture) {
  std::vector<const Trace*> traces;
  for (const auto& [rank, trace] : capture.ranks) traces.push_back(trace.get());
  traces.insert(traces.end(),
                {capture.dynamo.get(), capture.exported.get(), capture.validation.get()});
  std::erase(traces, nullptr);

  std::vector<LostFeature> lost;
  for (const Trace* trace : traces) {
    for (const Fact& fact : trace->facts) {
      if (fact.kind != "degraded") continue;
      const std::string name = fact.text("feature");
      if (std::ranges::find(lost, name, &LostFeature::name) != lost.end()) continue;
      lost.push_back({name, fact.text("message"), fact.text("loss"), fact.flag("essential")});
    }
  }
  return lost;
}

}  // namespace shardlens
