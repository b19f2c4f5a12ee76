#include "server/cli/command.h"
#include "server/cli/output/output.h"
#include "server/cli/target_options.h"
#include "server/cli/terminal.h"
#include "server/workspace/setup_error.h"

namespace shardlens::cli {
namespace {

class GraphCommand : public Command {
 public:
  Syntax syntax() override {
    Syntax syntax{.name = "graph",
                  .summary = "Print the joint forward and backward graph",
                  .examples = {"shardlens graph train.py --world-size 8",
                               "shardlens graph tiny --level local --part backward --rank 3",
                               "shardlens graph tiny --format dot | dot -Tsvg > graph.svg"}};
    syntax.options = {
        {.name = "--level",
         .help = "Ops on DTensors, or on one rank's shards",
         .value = &level_,
         .choices = {"dtensor", "local"}},
        {.name = "--part",
         .help = "Which part of the step",
         .value = &part_,
         .choices = {"joint", "forward", "backward"}},
        {.name = "--rank", .help = "Whose graph (default: 0)", .value = &rank_, .value_name = "R"},
        {.name = "--source",
         .help = "How the graph is captured",
         .value = &source_,
         .choices = {"auto", "exported", "recorded"}},
        {.name = "--format",
         .help = "How the graph is written",
         .value = &format_,
         .choices = {"text", "json", "dot"}}};
    targets_.add_to(syntax);
    return syntax;
  }

  ExitStatus run() override {
    Outcome outcome{.targets = {targets_.select_one()}};
    targets_.capture_and_analyze(outcome.targets,
                                 {.ranks = {rank_}, .other_ranks = false, .dynamo = false});
    print_failures(outcome);
    throw SetupError("this build has no graph printer", "");
  }

 private:
  TargetOptions targets_;
  std::string level_ = "dtensor";
  std::string part_ = "joint";
  int rank_ = 0;
  std::string source_ = "auto";
  std::string format_ = "text";
};

}  // namespace

std::unique_ptr<Command> graph_command() { return std::make_unique<GraphCommand>(); }

}  // namespace shardlens::cli
