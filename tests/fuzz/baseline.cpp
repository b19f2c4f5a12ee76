// A baseline is refused with a SetupError, or can be compared, written and read back unchanged.

#include "server/cli/baseline/baseline.h"

#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include "server/features/difference.h"
#include "server/workspace/setup_error.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace shardlens::cli;
  Baseline baseline;
  try {
    baseline = parse_baseline({reinterpret_cast<const char*>(data), size}, "baseline.json");
  } catch (const shardlens::SetupError&) {
    return 0;
  }
  if (parse_baseline(render_baseline(baseline), "baseline.json") != baseline) std::abort();
  for (const auto& [name, target] : baseline) {
    if (!subtract(target, target).increases.empty()) std::abort();
    subtract(target, baseline.begin()->second);
  }
  return 0;
}
