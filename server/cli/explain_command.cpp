#include <fmt/format.h>

#include "server/analysis/rule.h"
#include "server/cli/command.h"
#include "server/cli/terminal.h"
#include "server/workspace/setup_error.h"

namespace shardlens::cli {
namespace {

std::string list_rules() {
  std::vector<std::vector<std::string>> rows;
  for (const Rule* rule : all_rules()) {
    rows.push_back(
        {std::string(rule->name), std::string(spell(rule->severity)), std::string(rule->summary)});
  }
  return fmt::format("{}\n", fmt::join(align_columns(rows, "<<<"), "\n"));
}

class ExplainCommand : public Command {
 public:
  Syntax syntax() override {
    Option rule{.name = "RULE", .help = "A rule's name; none lists them all", .value = &name_};
    for (const Rule* each : all_rules()) rule.suggestions.emplace_back(each->name);
    return {.name = "explain",
            .summary = "Tell what a rule finds and why, with a bad and a good example",
            .options = {rule},
            .examples = {"shardlens explain wrong-gradient", "shardlens explain"}};
  }

  ExitStatus run() override {
    const Rule* rule = find_rule(name_);
    if (!rule && !name_.empty()) {
      const std::string_view nearest = nearest_rule(name_);
      throw SetupError(fmt::format("there is no rule `{}`", name_),
                       nearest.empty() ? "`shardlens explain` lists the rules"
                                       : fmt::format("did you mean `{}`?", nearest));
    }
    write_stdout(rule ? render_manual(*rule) : list_rules());
    return ExitStatus::kClean;
  }

 private:
  std::string name_;
};

}  // namespace

std::unique_ptr<Command> explain_command() { return std::make_unique<ExplainCommand>(); }

}  // namespace shardlens::cli
