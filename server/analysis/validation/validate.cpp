#include "server/analysis/validation/validate.h"

#include <algorithm>
#include <cmath>
#include <exception>
#include <optional>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/validation/exported_comparison.h"
#include "server/analysis/validation/op_comparison.h"
#include "server/analysis/validation/rule_findings.h"
#include "server/analysis/validation/run_failure.h"
#include "server/analysis/validation/unsharded_comparison.h"

namespace shardlens::validation {
namespace {

/// The executions of one run's ranks. Each `judge` method reports what it finds, and returns
/// whether the validation goes on.
class RunValidation {
 public:
  RunValidation(Backend& backend, const Ranks& ranks, const Sources& sources,
                const Options& options, Report& report)
      : backend_(backend),
        ranks_(ranks),
        sources_(sources),
        options_(options),
        report_(report),
        ops_(ranks),
        modules_(find_sharded_modules(ranks)),
        values_(values_of(backend, ranks)),
        kept_(pieces_of_modules(ranks, modules_)) {
    for (const Dataflow& rank : ranks) {
      for (const Witness& witness : rank.recording().witnesses) {
        kept_.push_back(rank.piece(witness.moment));
      }
    }
  }

  bool judge() {
    backend_.progress(fmt::format("executing the graphs ({})", options_.backend), 0.7);
    const Executed executed = values_.execute(kept_, Execution::Mode::kPlain, ops_.checks());
    if (!reproduces_the_script(values_)) return false;
    report_.add("execution", describe_execution(executed, "the recorded graph", options_));
    if (!judge_ops(executed, false)) return false;
    std::vector<Gap> gaps = ops_.summarize(executed.measurements, report_);
    if (!judge_unsharded(gaps)) return false;
    for (const Gap& gap : gaps) report_.add(gap);
    return !options_.cuda_graph || judge_cuda_graph();
  }

  bool judge_replicas() {
    const Executed executed = values_.execute(kept_, Execution::Mode::kPlain, ops_.checks());
    return reproduces_the_script(values_) && judge_ops(executed, true);
  }

 private:
  /// A trace lacks what NumPy or a raw kernel wrote to a tensor, so no verdict would hold.
  bool reproduces_the_script(const Values& values) {
    const bool is_exact = options_.backend == "lockstep" && options_.device == "cpu";
    const double tolerance = is_exact ? 1e-2 : 0.5;
    for (const Dataflow& rank : ranks_) {
      const std::vector<Witness>& witnesses = rank.recording().witnesses;
      if (witnesses.empty()) continue;
      const double negligible = 8 * precision_of(rank.recording(), rank.recording().ops).epsilon *
                                std::ranges::max(witnesses, {}, &Witness::norm).norm;
      std::vector<Numbers> tensors;
      for (const Witness& witness : witnesses)
        tensors.push_back(values[rank.piece(witness.moment)]);
      const std::vector<Magnitude> found = backend_.magnitudes(tensors);
      for (std::size_t i = 0; i < witnesses.size(); ++i) {
        const auto [least, most] = std::minmax(found.at(i).norm, witnesses[i].norm);
        if (most - least <= (tolerance * most) + negligible) continue;
        report_.stop(
            fmt::format("the graph of rank {} does not reproduce the value that the script had at "
                        "{}: something wrote to a tensor behind PyTorch's dispatcher",
                        rank.rank(), rank.place_of_context(witnesses[i].context).line()),
            "wrap NumPy code and raw kernels in `torch.library.custom_op`");
        return false;
      }
    }
    return true;
  }

  bool judge_ops(const Executed& executed, bool replicas_only) {
    const auto divergence = ops_.first_divergence(executed.measurements, replicas_only);
    if (divergence) report_.add(*divergence);
    return !divergence;
  }

  bool judge_unsharded(std::vector<Gap>& gaps) {
    backend_.progress("comparing with the unsharded model", 0.85);
    std::optional<Divergence> divergence;
    for (const Judgement& judgement :
         compare_with_unsharded(ranks_, modules_, values_, sources_, options_.has_reference)) {
      if (!divergence) divergence = judgement.divergence;
      if (judgement.compared() > 0 && !judgement.divergence) {
        report_.add("compared", {{"oracle", "unsharded"},
                                 {"reference", spell(judgement.reference)},
                                 {"subject", judgement.subject},
                                 {"values", static_cast<double>(judgement.values)},
                                 {"gradients", static_cast<double>(judgement.gradients)},
                                 {"updates", static_cast<double>(judgement.updates)},
                                 {"error", judgement.error}});
      }
      gaps.insert(gaps.end(), judgement.gaps.begin(), judgement.gaps.end());
    }
    if (divergence) report_.add(*divergence);
    return !divergence;
  }

  /// The replay must pass the comparisons of ops, and give the values that were just accepted.
  bool judge_cuda_graph() {
    backend_.progress("replaying as a CUDA graph", 0.95);
    Values replayed = values_.fresh();
    Executed executed;
    try {
      executed = replayed.execute(kept_, Execution::Mode::kCudaGraph, ops_.checks());
    } catch (const Incomparable& error) {
      report_.add(Gap{"the replay as a CUDA graph", error.what()});
      return true;
    }
    if (!reproduces_the_script(replayed)) return false;
    Fields fields = describe_execution(executed, "the recorded graph", options_);
    fields["cuda_graph"] = true;
    report_.add("execution", std::move(fields));
    if (!judge_ops(executed, false)) return false;

    std::set<Probe> seen;
    double equal = 0;
    double error = 0;
    for (const Piece& piece : kept_) {
      if (!seen.insert(piece.probe).second) continue;
      const Comparison comparison =
          backend_.compare(replayed[piece], values_[piece], values_.precision(), {});
      if (comparison.outcome != Comparison::Outcome::kAgrees) continue;
      ++equal;
      error = std::max(error, comparison.error);
    }
    if (equal > 0) {
      report_.add("compared", {{"oracle", "cuda_graph"}, {"values", equal}, {"error", error}});
    }
    if (const double others = static_cast<double>(seen.size()) - equal; others > 0) {
      report_.add(Gap{fmt::format("{:.0f} values of the CUDA graph", others),
                      "they differ from one execution to the next"});
    }
    return true;
  }

  Backend& backend_;
  const Ranks& ranks_;
  const Sources& sources_;
  const Options& options_;
  Report& report_;
  OpComparison ops_;
  std::vector<ModuleOnRanks> modules_;
  Values values_;
  std::vector<Piece> kept_;
};

/// Nothing, and the cause in `report`, unless all ranks reach their end.
std::optional<Ranks> record_ranks(Backend& backend, RunKind kind, const Options& options,
                                  Report& report) {
  Run run = backend.record(kind, options.world_size, {});
  for (const Recording& rank : run) {
    for (const Fact& fact : rank.trace->facts) {
      if (fact.kind == "substitute" || (fact.kind == "degraded" && !fact.flag("essential")))
        report.add(*rank.trace, fact);
    }
  }
  if (const std::optional<RunFailure> failure = find_failure(run)) {
    failure->add_to(report);
    return std::nullopt;
  }
  Ranks ranks;
  for (Recording& rank : run) ranks.emplace_back(std::move(rank));
  return ranks;
}

/// By its numbers, and by the rules for silent faults.
bool judge_run(Backend& backend, const Ranks& ranks, const Options& options, Report& report,
               RunKind kind) {
  Capture recorded{.world_size = options.world_size, .finished = true};
  for (const Dataflow& rank : ranks) recorded.ranks[rank.rank()] = rank.recording().trace;
  const std::vector<Diagnostic> faults = find_silent_faults(recorded);
  const Sources sources(recorded);
  RunValidation validation(backend, ranks, sources, options, report);
  const bool goes_on = kind == RunKind::kPlain ? validation.judge() : validation.judge_replicas();
  for (const Diagnostic& fault : faults) {
    const int rank = fault.ranks.empty() ? 0 : fault.ranks.front();
    add_finding(report, "finding", fault, *recorded.ranks.at(rank));
  }
  if (goes_on && kind == RunKind::kPlain) add_unreached_code(report, recorded);
  if (goes_on) backend.end_runs();
  return goes_on;
}

void run_all_stages(Backend& backend, const Options& options, Report& report) {
  backend.progress("running the ranks with real numbers", 0.1);
  std::optional<Ranks> ranks = record_ranks(backend, RunKind::kPlain, options, report);
  if (!ranks || !judge_run(backend, *ranks, options, report, RunKind::kPlain)) return;

  // Its own joint graph is what has just been executed.
  const bool traces_itself = ranks->front().trace().traces_itself();
  int dropouts = 0;
  for (const Dataflow& rank : *ranks) dropouts = std::max(dropouts, rank.recording().dropouts);
  if (dropouts > 0) {
    backend.progress("running the ranks with dropout", 0.1);
    ranks = record_ranks(backend, RunKind::kWithDropout, options, report);
    if (!ranks || !judge_run(backend, *ranks, options, report, RunKind::kWithDropout)) return;
    report.add("dropout", {{"calls", static_cast<double>(dropouts)}});
  }
  if (options.exported && (!traces_itself || !options.pass_name.empty()))
    compare_exported(backend, options, report);
}

}  // namespace

Trace validate(Backend& backend, const Options& options) {
  Report report;
  try {
    run_all_stages(backend, options, report);
  } catch (const std::exception& error) {
    report.stop(fmt::format("shardlens failed while it validated: {}", error.what()),
                "this is a fault of shardlens and not of the script: please report it");
  }
  return report.trace();
}

Fields describe_execution(const Executed& executed, const std::string& graph,
                          const Options& options) {
  return {{"graph", graph},
          {"backend", options.backend},
          {"device", options.device},
          {"cuda_graph", false},
          {"ranks", static_cast<double>(options.world_size)},
          {"operations", static_cast<double>(executed.operations)},
          {"peak_bytes", static_cast<double>(executed.peak_bytes)}};
}

}  // namespace shardlens::validation
