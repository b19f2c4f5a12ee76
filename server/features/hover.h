#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/analysis/variance/variations.h"
#include "server/features/expression_index.h"
#include "server/features/overview.h"
#include "server/features/run_labels.h"

namespace shardlens {

/// A tensor as an expression held it in some of its runs.
struct TensorFacts {
  std::string label;  ///< Its place in a container, "[0]"; else empty.
  TensorType type;
  Mesh mesh;                        ///< Of a DTensor.
  TensorType local;                 ///< This rank's part; `type` for a plain tensor.
  std::int64_t smallest_bytes = 0;  ///< Of the parts of all ranks.
  std::int64_t largest_bytes = 0;
  std::optional<TensorType> gradient;

  /// The DTensor behind a plain tensor.
  struct Source {
    TensorType type;
    Mesh mesh;
    bool is_shard = false;  ///< The tensor is its local part; else it is computed from that.
    std::string unwrapped;  ///< "line 60", if that is always at one place, and not on this line.
  };
  std::optional<Source> source;
  std::string spmd_type;  ///< "dp: V, tp: S(1)", as the `spmd_types` package has it.
  /// Of a plain tensor, for each axis on which all runs were inferred to be alike.
  std::vector<std::pair<std::string, Variation>> variations;

  /// What tells these runs from the others: "in blocks.1 to blocks.31", "called from line 60".
  std::string where;
  int count = 0;  ///< Of runs.
};

struct CollectiveFacts {
  Phase phase = Phase::kForward;
  CollectiveKind kind = CollectiveKind::kBarrier;
  std::string axis;
  std::int64_t bytes = 0;  ///< Of one call.
  int count = 0;           ///< Over all runs of the expression.
  bool implicit = false;
  bool recompute = false;
  std::string agent;
};

struct ModuleFacts {
  std::string label;
  std::string class_name;
  std::string where;                       ///< The paths of the modules that are alike.
  std::vector<ParameterFacts> parameters;  ///< Of one of them; named from it, repeats folded.
  std::int64_t local_bytes = 0;            ///< Of all parameters and buffers of one of them.
};

struct Hover {
  TextRange range;         ///< In the text that ran.
  std::string expression;  ///< On one line, shortened.
  int rank = 0;
  /// What holds for all runs: "same in blocks.0 to blocks.31". Empty for a single run.
  std::string where;
  std::vector<TensorFacts> tensors;
  std::vector<Mesh> meshes;
  std::vector<CollectiveFacts> collectives;
  std::string module_expression;  ///< What held `modules`: `expression`, or the callee of a call.
  std::vector<ModuleFacts> modules;
  std::string estimate;  ///< From `expression_estimate`; the caller fills it in.
  int omitted = 0;  ///< Further kinds of tensors and modules, beyond what a hover has room for.
  Id op = kNone;    ///< The op to show in the graph, if there is one.
};

/// What is known of the expression at `point` of the text that ran. None when it held no tensor,
/// module or mesh and caused no collective, so that other servers' hovers stand alone.
/// `variations` of another trace than the index's are not used.
std::optional<Hover> hover_at(const ExpressionIndex& index, std::string_view path, Point point,
                              const LineNow& line_now = {}, const Variations& variations = {});

struct HoverLink {
  std::string title;  ///< "open in graph".
  std::string url;
};

/// Why a hover may not be the last word.
enum class Caveat : std::uint8_t { kNone, kStale, kOfOneLayer, kProvisional };

struct HoverStyle {
  Caveat caveat = Caveat::kNone;
  std::vector<HoverLink> links;  ///< Put at the end; plain text has none.
};

/// All text from the user's code stays text in it, so a client may trust its links.
std::string render_markdown(const Hover& hover, const HoverStyle& style = {});
std::string render_plain_text(const Hover& hover, const HoverStyle& style = {});

}  // namespace shardlens
