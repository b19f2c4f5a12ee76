#include "server/cli/validate_command.h"

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <string>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "server/analysis/graph/passes.h"
#include "server/analysis/graph/run_order.h"
#include "server/cli/command.h"
#include "server/cli/output/output.h"
#include "server/cli/target_options.h"
#include "server/workspace/files.h"
#include "server/workspace/setup_error.h"

namespace shardlens::cli {
namespace {

bool started_by_torchrun() { return !environment_variable("TORCHELASTIC_RUN_ID").empty(); }

int torchrun_variable(const char* name) {
  constexpr int kDecimal = 10;
  return static_cast<int>(std::strtol(environment_variable(name).c_str(), nullptr, kDecimal));
}

class ValidateCommand : public Command {
 public:
  Syntax syntax() override {
    Syntax syntax{.name = "validate",
                  .summary = "Execute the step, and compare its results with the unsharded model's",
                  .examples = {"shardlens validate train.py --world-size 4 -- --size tiny",
                               "shardlens validate tiny --backend gloo",
                               "shardlens validate tiny --device cuda --cuda-graph",
                               "shardlens validate tiny --source exported --pass bucket"}};
    syntax.options = {{.name = "--backend",
                       .help = "What carries out the collectives (default: lockstep)",
                       .value = &backend_,
                       .choices = {"lockstep", "gloo", "nccl"}},
                      {.name = "--device",
                       .help = "Where the ops run (default: cuda with nccl, else cpu)",
                       .value = &device_,
                       .choices = {"cpu", "cuda"}},
                      {.name = "--cuda-graph",
                       .help = "Also replay the step as a CUDA graph, and compare again",
                       .value = &cuda_graph_},
                      {.name = "--source",
                       .help = "With `exported`, also execute the joint and the partitioned graph",
                       .value = &source_,
                       .choices = {"recorded", "exported"}},
                      {.name = "--pass",
                       .help = "Also execute the exported graph as this pass leaves it",
                       .value = &pass_,
                       .choices = {"bucket", "prefetch"}}};
    syntax.options.push_back(strict_option(strict_));
    output_.add_to(syntax);
    targets_.add_to(syntax);
    return syntax;
  }

  ExitStatus run() override {
    if (started_by_torchrun() && torchrun_variable("RANK") != 0) return serve_first_rank();
    return output_.print([&](Outcome& outcome) {
      const ValidateStage stage = chosen_stage();
      outcome.targets = select();
      std::vector<Stages> stages;
      for (const TargetOutcome& target : outcome.targets) {
        stages.push_back(only(pass_.empty() ? stage : with_pass(stage, target)));
      }
      targets_.capture(outcome.targets, stages);
      record_failed_scripts(outcome.targets);
      for (TargetOutcome& target : outcome.targets) {
        target.analysis = analyze(target.capture, target.configured.settings);
        add_validation(target, stage, strict_);
      }
    });
  }

 private:
  static Stages only(ValidateStage stage) {
    return {.ranks = {}, .other_ranks = false, .dynamo = false, .validation = std::move(stage)};
  }

  [[nodiscard]] ValidateStage chosen_stage() const {
    const bool needs_gpu = backend_ == "nccl" || cuda_graph_;
    if (needs_gpu && device_ == "cpu") {
      throw SetupError(std::string(cuda_graph_ ? "--cuda-graph" : "NCCL") + " needs a GPU",
                       "leave out `--device cpu`");
    }
    if (cuda_graph_ && backend_ == "gloo") {
      throw SetupError("a CUDA graph cannot hold Gloo's collectives, which run on the CPU",
                       "use `--backend lockstep` or `--backend nccl`");
    }
    const bool on_gpu = needs_gpu || device_ == "cuda";
    const char* const of_real_ranks = on_gpu ? "nccl" : "gloo";
    const std::string usual_backend = started_by_torchrun() ? of_real_ranks : "lockstep";
    return {{{"backend", backend_.empty() ? usual_backend : backend_},
             {"device", std::string(on_gpu ? "cuda" : "cpu")},
             {"cuda_graph", cuda_graph_},
             {"exported", source_ == "exported" || !pass_.empty()},
             {"torchrun", started_by_torchrun()}}};
  }

  /// Every run of this command, not only the validation itself, gets `validate-args`.
  [[nodiscard]] std::vector<TargetOutcome> select() const {
    std::vector<TargetOutcome> targets = targets_.select();
    if (started_by_torchrun() && targets.size() > 1) {
      throw SetupError("under torchrun, one target is validated at a time", "name one");
    }
    for (TargetOutcome& outcome : targets) {
      Target& target = outcome.configured.target;
      target.args = target.validate_args.value_or(target.args);
      if (started_by_torchrun()) target.world_size = torchrun_variable("WORLD_SIZE");
    }
    return targets;
  }

  /// Rank 0 prints the outcome. Another exit status here would have torchrun kill it before that.
  ExitStatus serve_first_rank() {
    Outcome outcome{.targets = select()};
    targets_.capture_and_analyze(outcome.targets, only(chosen_stage()));
    print_failures(outcome);
    return outcome.complete() ? ExitStatus::kClean : ExitStatus::kFailed;
  }

  /// The pass runs here, on each rank's exported graph, and the backend follows its order.
  [[nodiscard]] ValidateStage with_pass(ValidateStage stage, const TargetOutcome& target) const {
    std::vector<Stages> exports;
    for (int rank = 0; rank < target.configured.target.world_size; ++rank) {
      exports.push_back({.ranks = {}, .dynamo = false, .exported = ExportStage{rank}});
    }
    std::vector<TargetOutcome> ranks(exports.size(), target);
    targets_.capture(ranks, exports);
    std::vector<graph::RunOrder> orders;
    for (const TargetOutcome& rank : ranks) {
      graph::Graph joint;
      if (const auto& trace = rank.capture.exported) {
        joint = graph::build_graph(trace, graph::Level::kLocal, graph::Part::kJoint);
        graph::apply(pass_ == "bucket" ? graph::Pass::kBucket : graph::Pass::kPrefetch, joint);
      }
      orders.push_back(graph::run_order(joint));
    }
    stage.options["pass_name"] = pass_;
    stage.options["pass_orders"] = nlohmann::json(orders).dump();
    return stage;
  }

  /// The rules explain a script that raises or hangs better than the validation can.
  void record_failed_scripts(std::vector<TargetOutcome>& targets) const {
    const auto has_failed = [](const TargetOutcome& target) {
      const auto& trace = target.capture.validation;
      return trace && summarize_validation(*trace).script_failed;
    };
    std::vector<TargetOutcome> failed;
    std::ranges::copy_if(targets, std::back_inserter(failed), has_failed);
    if (failed.empty()) return;
    targets_.capture(failed, Stages{.dynamo = false});
    auto recorded = failed.begin();
    for (TargetOutcome& target : targets) {
      if (!has_failed(target)) continue;
      recorded->capture.validation = target.capture.validation;
      target = std::move(*recorded++);
    }
  }

  TargetOptions targets_;
  OutputOptions output_;
  std::string backend_;
  std::string device_;
  bool cuda_graph_ = false;
  bool strict_ = false;
  std::string source_ = "recorded";
  std::string pass_;
};

}  // namespace

std::unique_ptr<Command> validate_command() { return std::make_unique<ValidateCommand>(); }

ValidateStage default_validation() {
  return {{{"backend", std::string("lockstep")}, {"device", std::string("cpu")}}};
}

void add_validation(TargetOutcome& target, const ValidateStage& stage, bool strict) {
  const auto& trace = target.capture.validation;
  target.validation = {.backend = std::get<std::string>(stage.options.at("backend")),
                       .device = std::get<std::string>(stage.options.at("device")),
                       .summary = trace ? summarize_validation(*trace, target.analysis.diagnostics)
                                        : ValidationSummary{}};
  const ValidationSummary& summary = target.validation->summary;
  const bool has_error =
      std::ranges::count(target.analysis.diagnostics, Severity::kError, &Diagnostic::severity) > 0;
  if (summary.verdict == ValidationSummary::Verdict::kNotValidated && !has_error &&
      target.failures().empty()) {
    target.capture.failures.push_back({summary.headline, "", summary.location});
  }
  if (strict && summary.verdict == ValidationSummary::Verdict::kPartial) {
    target.capture.failures.push_back(
        {"only a part of the step was validated, which `--strict` does not accept",
         "the target's summary tells what was left out, and why"});
  }
}

Option strict_option(bool& value) {
  return {
      .name = "--strict", .help = "Exit with 2 if only a part could be validated", .value = &value};
}

}  // namespace shardlens::cli
