#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "server/analysis/graph/graph.h"
#include "server/analysis/graph/outline.h"
#include "server/analysis/graph/passes.h"
#include "server/trace/capture.h"

namespace shardlens {

enum class GraphSource : std::uint8_t {
  kAuto,  ///< The exported graph when the capture has one with a backward, else the recorded one.
  kExported,
  kRecorded,
};

struct GraphOptions {
  graph::Level level = graph::Level::kDTensor;
  graph::Part part = graph::Part::kJoint;
  graph::Pass pass = graph::Pass::kNone;  ///< A pass implies the local level.
  GraphSource source = GraphSource::kAuto;
  int rank = 0;
  bool fold = true;  ///< A layer that repeats an earlier one is a single line.

  auto operator<=>(const GraphOptions&) const = default;
};

/// The capture does not hold what was asked for. The message names the cause.
class GraphUnavailable : public std::runtime_error {
 public:
  explicit GraphUnavailable(CaptureFailure cause)
      : std::runtime_error(cause.message), failure(std::move(cause)) {}

  CaptureFailure failure;
};

/// A capture path that made no graph.
struct FailedPath {
  std::string path;  ///< Empty when the cause rules out every path.
  std::string message;
  std::string help;
  Location location;
};

/// What a pass has changed.
struct PassSummary {
  graph::Communication before;
  graph::Communication after;
  std::vector<int> agreeing_ranks;  ///< Those that were checked to keep the same order.
};

/// A graph with all that its header says. It keeps its trace alive.
struct GraphView {
  /// What is shown: never `kAuto`, and `kForward` in place of a joint graph with no backward.
  GraphOptions options;
  std::string target;
  std::string path;     ///< What made the graph: "dynamo", "aot", "strict", "traced" or "recorded".
  std::string subject;  ///< The module or function that was exported.
  std::vector<FailedPath> failed_paths;
  std::vector<std::string> notes;  ///< Caveats, such as a missing backward.
  bool complete = true;            ///< False when the run ended before the step did.
  bool min_cut = false;            ///< PyTorch's partitioner chose what is saved; else autograd.
  std::optional<PassSummary> pass_summary;
  graph::Graph graph;
  std::vector<graph::Graph> subgraphs;

  /// The outline of `graph`, folded if the options say so.
  [[nodiscard]] std::vector<graph::Section> sections() const;
};

/// Throws `GraphUnavailable` when the rank is not captured (yet), or no exported graph exists for
/// `kExported`. A step without ops gives an empty graph and a note. A pass is checked against the
/// other recorded ranks, or for an exported graph against `other_exports`.
GraphView view_graph(const Capture& capture, const GraphOptions& options,
                     const std::vector<std::shared_ptr<const Trace>>& other_exports = {});

/// Why a run did not reach its end, and where it stood.
CaptureFailure why_cut_short(const Trace& trace);

/// One other rank from each group that the graph communicates in: those to check a pass against.
std::vector<int> peers_of(const GraphView& view);

/// The whole graph, unfolded, as docs/graphs.md describes it.
std::string render_graph_json(const GraphView& view,
                              const std::function<std::string(const std::string&)>& spell_path);

/// Graphviz, with a cluster for each module and region, and repeated layers folded.
std::string render_graph_dot(const GraphView& view);

}  // namespace shardlens
