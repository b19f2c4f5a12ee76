#include <fmt/format.h>

#include "server/analysis/rule.h"
#include "server/cli/baseline/gate.h"
#include "server/cli/command.h"
#include "server/cli/destination.h"
#include "server/cli/estimate/chrome_trace.h"
#include "server/cli/output/output.h"
#include "server/cli/since.h"
#include "server/cli/target_options.h"
#include "server/cli/validate_command.h"
#include "server/workspace/suggestion.h"

namespace shardlens::cli {
namespace {

std::vector<std::string> rule_names() {
  std::vector<std::string> names;
  for (const Rule* rule : all_rules()) names.emplace_back(rule->name);
  return names;
}

void turn_off(const std::string& rule, std::vector<TargetOutcome>& targets) {
  if (find_rule(rule) == nullptr) {
    throw SetupError(fmt::format("there is no rule `{}`", rule),
                     suggest(rule, rule_names(), "rules"));
  }
  for (TargetOutcome& target : targets) target.configured.settings.severities[rule].reset();
}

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
    syntax.options.push_back({.name = "--ignore",
                              .help = "Turn this rule off; may be repeated",
                              .value = &ignored_,
                              .value_name = "RULE",
                              .suggestions = rule_names()});
    syntax.options.push_back({.name = "--validate",
                              .help = "Also execute the step and compare it with the unsharded one",
                              .value = &validate_});
    syntax.options.push_back(strict_option(strict_));
    syntax.options.back().needs = "--validate";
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
    syntax.options.push_back({.name = "--chrome-trace",
                              .help = "Save the estimated timeline of the step, for Perfetto",
                              .value = &chrome_trace_,
                              .value_name = "FILE"});
    syntax.options.push_back(
        {.name = "--since",
         .help = "List what has changed in collectives, memory and time since this Git commit",
         .value = &since_,
         .value_name = "REVISION"});
    targets_.add_to(syntax);
    return syntax;
  }

  ExitStatus run() override {
    return output_.print([&](Outcome& outcome) {
      std::vector<TargetOutcome> targets = targets_.select();
      for (const std::string& rule : ignored_) turn_off(rule, targets);
      if (!chrome_trace_.empty()) {
        check_destination(chrome_trace_, "the timeline", "--chrome-trace step.json");
      }
      std::optional<BaselineGate> gate;
      if (!baseline_.empty()) gate.emplace(baseline_, update_baseline_);
      std::optional<Since> since;
      if (!since_.empty()) since.emplace(since_, targets);

      Stages stages;
      if (export_) stages.exported.emplace();
      if (validate_) stages.validation = default_validation();
      targets_.capture_and_analyze(targets, stages);
      if (validate_) {
        for (TargetOutcome& target : targets) add_validation(target, *stages.validation, strict_);
      }
      if (since) since->apply(targets, targets_);
      outcome.targets = std::move(targets);
      if (gate) gate->apply(outcome);
      if (!chrome_trace_.empty()) write_chrome_trace(outcome, chrome_trace_);
    });
  }

 private:
  TargetOptions targets_;
  OutputOptions output_;
  std::vector<std::string> ignored_;
  bool validate_ = false;
  bool strict_ = false;
  bool export_ = false;
  std::string baseline_;
  std::string since_;
  bool update_baseline_ = false;
  std::string chrome_trace_;
};

}  // namespace

std::unique_ptr<Command> check_command() { return std::make_unique<CheckCommand>(); }

}  // namespace shardlens::cli
