#include "server/cli/validate_command.h"

#include "server/cli/command.h"
#include "server/cli/output/output.h"
#include "server/cli/target_options.h"

namespace shardlens::cli {
namespace {

class ValidateCommand : public Command {
 public:
  Syntax syntax() override {
    Syntax syntax{.name = "validate",
                  .summary = "Execute the step, and compare its results with the unsharded model's",
                  .examples = {"shardlens validate train.py --world-size 4 -- --size tiny",
                               "shardlens validate tiny --backend gloo"}};
    syntax.options = {{.name = "--backend",
                       .help = "What carries out the collectives",
                       .value = &backend_,
                       .choices = {"lockstep", "gloo", "nccl"}},
                      {.name = "--device",
                       .help = "Where the ops run",
                       .value = &device_,
                       .choices = {"cpu", "cuda"}}};
    output_.add_to(syntax);
    targets_.add_to(syntax);
    return syntax;
  }

  ExitStatus run() override {
    return output_.print([&](Outcome& outcome) {
      const ValidateStage stage{{{"backend", backend_}, {"device", device_}}};
      outcome.targets = targets_.select();
      targets_.capture_and_analyze(
          outcome.targets,
          {.ranks = {}, .other_ranks = false, .dynamo = false, .validation = stage});
      for (TargetOutcome& target : outcome.targets) add_validation(target, stage);
    });
  }

 private:
  TargetOptions targets_;
  OutputOptions output_;
  std::string backend_ = "lockstep";
  std::string device_ = "cpu";
};

}  // namespace

std::unique_ptr<Command> validate_command() { return std::make_unique<ValidateCommand>(); }

ValidateStage default_validation() {
  return {{{"backend", std::string("lockstep")}, {"device", std::string("cpu")}}};
}

void add_validation(TargetOutcome& target, const ValidateStage& stage) {
  target.validation = {.backend = std::get<std::string>(stage.options.at("backend")),
                       .device = std::get<std::string>(stage.options.at("device"))};
}

}  // namespace shardlens::cli
