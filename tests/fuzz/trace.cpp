// Any text is refused with a BadRecord or read. What was read until then can be analysed and made
// into a graph, as it is when a run breaks off.

#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include "server/analysis/analysis.h"
#include "server/analysis/graph/graph.h"
#include "server/trace/reader.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace shardlens;
  TraceReader reader;
  try {
    reader.add_lines({reinterpret_cast<const char*>(data), size});
  } catch (const BadRecord& error) {
    if (*error.what() == '\0') std::abort();
  }
  if (!reader.begun()) return 0;
  const auto trace = reader.snapshot();
  analyze({.world_size = trace->world_size, .ranks = {{trace->rank, trace}}, .finished = true}, {});
  graph::build_graph(trace, graph::Level::kDTensor, graph::Part::kJoint);
  return 0;
}
