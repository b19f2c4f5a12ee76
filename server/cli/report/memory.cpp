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

nlohmann::json memory_data(const TargetOutcome& target, const Places& places) {
  const Memory& memory = target.analysis.memory;
  nlohmann::json samples = nlohmann::json::array();
  for (const MemorySample& sample : memory.timeline) samples.push_back(sample_data(sample));
  return {{"kinds", {"parameters", "optimizer state", "gradients", "activations", "buffers"}},
          {"samples", samples},
          {"peak", sample_data(memory.peak)},
          {"peakPlace", place_data(memory.peak_location, places)},
          {"budget", target.configured.settings.memory_budget}};
}

}  // namespace shardlens::cli
