#include "server/cli/baseline/gate.h"
#include "server/cli/command.h"
#include "server/cli/output/output.h"
#include "server/cli/target_options.h"
#include "server/cli/validate_command.h"

namespace shardlens::cli {
namespace {

class CheckCommand : public Command {
 public:
  Syntax syntax() override {
    Syntax syntax{
        .name = "check",
        .summary = "Find sharding faults and graph breaks, and list the collectives",
        .examples = {"shardlens check train.py --world-size 8 -- --size 8b",
                     "shardlens check small large --world-size 8,64 --format concise",
                     "shardlens check --baseline shardlens-baseline.json --update-baseline",
                     "shardlens check --baseline shardlens-baseline.json --format github"}};
    output_.add_to(syntax);
    syntax.options.push_back({.name = "--validate",
                              .help = "Also execute the step and compare it with the unsharded one",
                              .value = &validate_});
    syntax.options.push_back({.name = "--export",
                              .help = "Also export the joint graph, and note where that fails",
                              .value = &export_});
    syntax.options.push_back({.name = "--baseline",
                              .help = "Fail on more traffic than this file records",
                              .value = &baseline_,
                              .value_name = "FILE"});
    syntax.options.push_back({.name = "--update-baseline",
                              .help = "Record this run in the baseline",
                              .value = &update_baseline_,
                              .needs = "--baseline"});
    targets_.add_to(syntax);
    return syntax;
  }

  ExitStatus run() override {
    return output_.print([&](Outcome& outcome) {
      std::vector<TargetOutcome> targets = targets_.select();
      std::optional<BaselineGate> gate;
      if (!baseline_.empty()) gate.emplace(baseline_, update_baseline_);

      Stages stages;
      if (export_) stages.exported.emplace();
      if (validate_) stages.validation = default_validation();
      targets_.capture_and_analyze(targets, stages);
      if (validate_) {
        for (TargetOutcome& target : targets) add_validation(target, *stages.validation);
      }
      outcome.targets = std::move(targets);
      if (gate) gate->apply(outcome);
    });
  }

 private:
  TargetOptions targets_;
  OutputOptions output_;
  bool validate_ = false;
  bool export_ = false;
  std::string baseline_;
  bool update_baseline_ = false;
};

}  // namespace

std::unique_ptr<Command> check_command() { return std::make_unique<CheckCommand>(); }

}  // namespace shardlens::cli
