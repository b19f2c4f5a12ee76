#include <algorithm>
#include <filesystem>

#include <fmt/format.h>

#include "server/cli/command.h"
#include "server/cli/destination.h"
#include "server/cli/output/escape.h"
#include "server/cli/output/output.h"
#include "server/cli/output/summary.h"
#include "server/cli/report/page.h"
#include "server/cli/target_options.h"
#include "server/cli/terminal.h"
#include "server/workspace/files.h"

namespace shardlens::cli {
namespace {

class ReportCommand : public Command {
 public:
  Syntax syntax() override {
    Syntax syntax{
        .name = "report",
        .summary = "Write one HTML file with placements, findings, traffic, memory and graph",
        .options = {{.name = "-o,--output",
                     .help = "The file to write",
                     .value = &file_,
                     .value_name = "FILE",
                     .required = true}},
        .examples = {"shardlens report train.py --world-size 8 -o report.html",
                     "shardlens report -o report.html"}};
    targets_.add_to(syntax);
    return syntax;
  }

  ExitStatus run() override {
    check_destination(file_, "the report", "-o report.html");
    Outcome outcome{.targets = targets_.select(), .fail_on = std::nullopt};
    targets_.capture_and_analyze(outcome.targets, {});
    print_failures(outcome);
    if (std::ranges::none_of(outcome.targets, &TargetOutcome::first_rank))
      return ExitStatus::kFailed;

    write_file_atomically(std::filesystem::absolute(file_),
                          render_report(outcome, Places(outcome, std::filesystem::current_path())));
    write_stdout(fmt::format("Wrote {}. {}.\n", printable(file_), describe_verdict(outcome)));
    return outcome.exit_status();
  }

 private:
  TargetOptions targets_;
  std::string file_;
};

}  // namespace

std::unique_ptr<Command> report_command() { return std::make_unique<ReportCommand>(); }

}  // namespace shardlens::cli
