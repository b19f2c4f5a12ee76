#pragma once

#include <functional>
#include <string>

#include "server/cli/command.h"
#include "server/cli/outcome.h"

namespace shardlens::cli {

/// `--format` and `--fail-on`, for the commands that give findings.
class OutputOptions {
 public:
  void add_to(Syntax& syntax);

  /// Lets `work` fill in an outcome, prints it, and returns its exit status. A SetupError of `work`
  /// becomes one of the outcome's failures, so that a program that reads stdout hears of it too.
  ExitStatus print(const std::function<void(Outcome&)>& work) const;

 private:
  std::string format_ = "full";
  std::string fail_on_ = "warning";
  bool all_notes_ = false;
};

/// Writes the outcome's failures to stderr.
void print_failures(const Outcome& outcome);

}  // namespace shardlens::cli
