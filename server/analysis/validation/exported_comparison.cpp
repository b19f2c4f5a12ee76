#include "server/analysis/validation/exported_comparison.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/validation/run_failure.h"
#include "server/analysis/validation/values.h"

namespace shardlens::validation {
namespace {

using GraphKind = Exported::Graph::Kind;

/// One graph of all ranks.
class GraphComparison {
 public:
  GraphComparison(Backend& backend, const Run& run, const std::vector<Exported>& ranks,
                  std::size_t graph)
      : backend_(backend),
        run_(run),
        ranks_(ranks),
        graph_(graph),
        values_(backend, programs(), {}) {
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      for (std::size_t i = 0; i < ranks[rank].results.size(); ++i)
        pieces_.push_back(piece(rank, i));
    }
  }

  /// Returns whether nothing diverged.
  bool judge(const Options& options, Report& report) {
    const std::string name = name_of(options);
    backend_.progress("executing " + name, 0.8);
    report.add("execution", describe_execution(values_.execute(pieces_), name, options));
    Judgement judgement;
    for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
      const Place place{run_[rank].trace.get(), ranks_[rank].frame, kNone, Phase::kForward};
      const Precision precision = precision_of(run_[rank], ranks_[rank].graphs[graph_].ops);
      for (std::size_t i = 0; i < ranks_[rank].results.size(); ++i) {
        const Exported::Result& result = ranks_[rank].results[i];
        const std::string subject = fmt::format(
            "{}`{}` in {}", result.is_gradient ? "the gradient of " : "", result.name, name);
        const Comparison comparison = compare(piece(rank, i), result.eager, precision);
        if (comparison.differs()) {
          const Fields details = {{"reference", "eager"}, {"subject", subject}};
          report.add(
              Divergence{"exported", place, static_cast<int>(rank), comparison, "", details});
          return false;
        }
        if (comparison.outcome == Comparison::Outcome::kUndecided) {
          const char* reason =
              "it is laid out otherwise in eager PyTorch, or no larger than its rounding error";
          judgement.gaps = {{subject, reason, place}};
          continue;
        }
        ++(result.is_gradient ? judgement.gradients : judgement.values);
        judgement.error = std::max(judgement.error, comparison.error);
      }
    }
    report.add("compared", {{"oracle", "exported"},
                            {"reference", "eager"},
                            {"subject", name},
                            {"values", static_cast<double>(judgement.values)},
                            {"gradients", static_cast<double>(judgement.gradients)},
                            {"error", judgement.error}});
    for (const Gap& gap : judgement.gaps) report.add(gap);
    values_.release();
    std::ranges::for_each(disturbed_, &Values::release);
    return true;
  }

 private:
  [[nodiscard]] std::vector<int> programs() const {
    std::vector<int> found;
    for (const Exported& rank : ranks_) found.push_back(rank.graphs.at(graph_).program);
    return found;
  }

  [[nodiscard]] std::string name_of(const Options& options) const {
    const GraphKind kind = ranks_.front().graphs[graph_].kind;
    if (kind == GraphKind::kPartitioned) return "the partitioned graph";
    if (kind == GraphKind::kJoint) return "the joint graph";
    return fmt::format("the joint graph after the {} pass", options.pass_name);
  }

  [[nodiscard]] Piece piece(std::size_t rank, std::size_t result) const {
    const Exported::Graph& graph = ranks_[rank].graphs[graph_];
    const Moment moment = graph.results.at(result);
    return {.probe = {graph.program, moment.before, moment.value},
            .local = &run_[rank].trace->type_of(moment.value)};
  }

  /// Eager PyTorch cannot be disturbed, so what disturbing does to the graph is added to its value.
  Comparison compare(const Piece& piece, const Numbers& eager, Precision precision) {
    const Numbers& found = values_[piece];
    if (found.shape != eager.shape) return {.outcome = Comparison::Outcome::kUndecided};
    Comparison comparison = backend_.compare(found, eager, precision, {});
    if (!comparison.differs() || !is_floating(*piece.local)) return comparison;
    while (disturbed_.size() < kDisturbedRuns) {
      disturbed_.emplace_back(values_.fresh()).execute(pieces_, Execution::Mode::kDisturbed);
    }
    std::vector<Numbers> variants;
    for (const Values& run : disturbed_) {
      variants.push_back(total_of({eager, run[piece], found}));
      variants.back().weights.back() = -1;
    }
    return backend_.compare(found, eager, precision, variants);
  }

  Backend& backend_;
  const Run& run_;
  const std::vector<Exported>& ranks_;
  std::size_t graph_;
  Values values_;
  std::vector<Piece> pieces_;
  std::vector<Values> disturbed_;
};

std::vector<Exported> exported_by_ranks(Backend& backend, const Run& run) {
  if (const auto failure = find_failure(run)) throw Incomparable(failure->clause());
  std::vector<Exported> ranks;
  for (const Recording& rank : run) {
    ranks.push_back(backend.exported(rank.program));
    if (ranks.back().graphs.size() != ranks.front().graphs.size()) {
      throw Incomparable("only some ranks have a backward");
    }
  }
  return ranks;
}

}  // namespace

void compare_exported(Backend& backend, const Options& options, Report& report) {
  backend.progress("exporting each rank's graph", 0.1);
  const Run run = backend.record(RunKind::kExported, options.world_size, {});
  std::vector<Exported> ranks;
  try {
    ranks = exported_by_ranks(backend, run);
  } catch (const Incomparable& error) {
    return report.add(Gap{"the exported graph", error.what()});
  }
  const std::vector<Exported::Graph>& graphs = ranks.front().graphs;
  if (!options.pass_name.empty() &&
      std::ranges::count(graphs, GraphKind::kAfterPass, &Exported::Graph::kind) == 0) {
    report.add(Gap{"the pass", "`shardlens graph --source exported` gives no graph"});
  }
  for (std::size_t graph = 0; graph < graphs.size(); ++graph) {
    if (!GraphComparison(backend, run, ranks, graph).judge(options, report)) return;
  }
}

}  // namespace shardlens::validation
