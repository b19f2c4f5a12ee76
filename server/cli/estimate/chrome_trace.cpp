#include "server/cli/estimate/chrome_trace.h"

#include <cmath>
#include <string>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "server/analysis/estimate/estimate.h"
#include "server/analysis/wording.h"
#include "server/cli/output/places.h"
#include "server/features/timeline_lanes.h"
#include "server/trace/notation.h"
#include "server/workspace/files.h"

namespace shardlens::cli {
namespace {

/// Whole nanoseconds, so that rounding makes no event reach into the next.
double nanoseconds(double seconds) { return std::round(seconds * 1e9); }

class EventWriter {
 public:
  explicit EventWriter(const Places& places) : places_(places) {}

  void add_rank(const std::string& name, const Trace& trace, const estimate::Timeline& timeline) {
    ++process_;
    add_name("process_name", 0, name);
    int thread = 0;
    for (const TimelineLane& lane : lanes_of(trace, timeline)) {
      add_name("thread_name", ++thread, lane.name);
      for (const estimate::Span& span : lane.spans) add_span(trace, span, thread);
    }
  }

  [[nodiscard]] std::string text() const {
    return fmt::format("{{\"displayTimeUnit\": \"ms\", \"traceEvents\": [{}\n]}}\n", events_);
  }

 private:
  void add(const nlohmann::ordered_json& event) {
    events_ += events_.empty() ? "\n" : ",\n";
    events_ += event.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
  }

  void add_name(const char* what, int thread, const std::string& name) {
    add({{"ph", "M"},
         {"name", what},
         {"pid", process_},
         {"tid", thread},
         {"args", {{"name", name}}}});
  }

  void add_span(const Trace& trace, const estimate::Span& span, int thread) {
    const Op& op = trace.ops[span.op];
    const Call& call = trace.calls[op.call];
    const Context& context = trace.contexts[op.context];
    const Location location = trace.location_of(op);
    add({{"ph", "X"},
         {"name",
          call.collective ? std::string(spell(call.collective->kind)) : operator_name(call)},
         {"cat", span.is_collective ? "communication" : "compute"},
         {"pid", process_},
         {"tid", thread},
         {"ts", nanoseconds(span.start) / 1e3},
         {"dur", (nanoseconds(span.end) - nanoseconds(span.start)) / 1e3},
         {"args",
          {{"phase", spell(context.phase)},
           {"module", context.module == kNone ? "" : trace.modules[context.module].path},
           {"line", location.file.empty() ? "" : places_.spell_line(location)}}}});
  }

  const Places& places_;
  std::string events_;
  int process_ = 0;
};

}  // namespace

void write_chrome_trace(const Outcome& outcome, const std::filesystem::path& file) {
  const Places places(outcome, std::filesystem::current_path());
  EventWriter writer(places);
  for (const TargetOutcome& target : outcome.targets) {
    const Estimate* result = target.analysis.estimate.get();
    if (result == nullptr) {
      throw SetupError(
          fmt::format("the timeline was not written, since `{}` ran no whole step", target.name),
          "mend what stopped it, and run this again");
    }
    for (const auto& [number, rank] : result->ranks) {
      writer.add_rank(
          fmt::format("{}, rank {} (estimate for {})", target.name, number, result->hardware.name),
          *target.capture.ranks.at(number), rank.timeline);
    }
  }
  write_file_atomically(std::filesystem::absolute(file), writer.text());
}

}  // namespace shardlens::cli
