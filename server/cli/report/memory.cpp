#include <algorithm>

#include <nlohmann/json.hpp>

#include "server/cli/report/sections.h"
#include "server/trace/notation.h"

namespace shardlens::cli {
namespace {

nlohmann::json sample_data(const MemorySample& sample) {
  const MemoryUse& use = sample.use;
  return {{"phase", spell(sample.phase)},
          {"bytes", {use.parameters, use.optimizer, use.gradients, use.activations, use.buffers}}};
}

}  // namespace

nlohmann::json memory_data(const ShownRank& rank) {
  const Memory& memory = rank.measures.memory;
  nlohmann::json samples = nlohmann::json::array();
  for (const MemorySample& sample : memory.timeline) samples.push_back(sample_data(sample));
  return {{"samples", samples},
          {"peak", sample_data(memory.peak)},
          {"peakPlace", place_data(memory.peak_location, rank.places)},
          {"budget", rank.target.configured.settings.memory_budget}};
}

nlohmann::json figures_data(const Analysis& measures) {
  MemorySample highest;
  for (const MemorySample& sample : measures.memory.timeline) {
    for (const MemoryPart part : kMemoryParts) {
      highest.use.*part = std::max(highest.use.*part, sample.use.*part);
    }
  }
  return {{"peak", sample_data(measures.memory.peak)["bytes"]},
          {"highest", sample_data(highest)["bytes"]},
          {"steps", measures.cost.steps},
          {"count", measures.cost.total.count},
          {"moved", measures.cost.total.moved}};
}

}  // namespace shardlens::cli
