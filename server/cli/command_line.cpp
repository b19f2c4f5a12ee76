#include "server/cli/command_line.h"

#include <algorithm>
#include <array>
#include <exception>
#include <type_traits>

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include "server/cli/command.h"
#include "server/cli/output/output.h"
#include "server/cli/terminal.h"
#include "server/workspace/setup_error.h"
#include "server/workspace/suggestion.h"

namespace shardlens::cli {
namespace {

constexpr const char* kDescription =
    "Shows what a sharded PyTorch program will do before it reaches a cluster, by running one\n"
    "step of it on a simulated one. It needs no GPU and no change to the script.\n";

constexpr const char* kFooter = R"(Examples:
  shardlens check train.py --world-size 8 -- --config small.toml
  shardlens init && shardlens check
  shardlens check --help

Exit status: 0 clean, 1 findings, 2 shardlens could not do its job.)";

void add_option(CLI::App& app, const Option& option) {
  CLI::Option* added = std::visit(
      [&]<class Value>(Value* value) {
        if constexpr (std::is_same_v<Value, bool>) {
          return app.add_flag(option.name, *value, option.help);
        } else {
          return app.add_option(option.name, *value, option.help)->type_name(option.value_name);
        }
      },
      option.value);
  if (std::holds_alternative<std::vector<int>*>(option.value)) {
    added->delimiter(',')->allow_extra_args(false)->option_text(option.value_name);
  }
  if (std::holds_alternative<std::vector<std::string>*>(option.value) && !option.is_positional()) {
    added->allow_extra_args(false)->option_text(option.value_name);
  }
  if (!option.choices.empty()) {
    added->check(CLI::IsMember(option.choices).description(""));
    if (!option.is_positional()) {
      added->type_name(fmt::format("{}", fmt::join(option.choices, "|")));
    }
  }
  if (const auto* text = std::get_if<std::string*>(&option.value); text && !(*text)->empty()) {
    added->description(fmt::format("{} (default: {})", option.help, **text));
  }
  if (option.required) added->required();
  if (!option.needs.empty()) added->needs(option.needs)->option_text(" ");
}

void add_command(CLI::App& app, const Syntax& syntax) {
  CLI::App* command = app.add_subcommand(syntax.name, syntax.summary)->group("Commands");
  for (const Option& option : syntax.options) add_option(*command, option);
  command->footer(fmt::format(
      "{}Examples:\n  {}",
      syntax.script_arguments ? "Whatever follows `--` is passed to the script.\n\n" : "",
      fmt::join(syntax.examples, "\n  ")));
}

/// Removes `--` and what follows it from `arguments`.
std::optional<std::vector<std::string>> take_script_arguments(std::vector<std::string>& arguments) {
  const auto separator = std::ranges::find(arguments, "--");
  if (separator == arguments.end()) return std::nullopt;
  std::vector<std::string> taken(separator + 1, arguments.end());
  arguments.erase(separator, arguments.end());
  return taken;
}

SetupError unknown_command(const std::string& word, const std::vector<Syntax>& syntaxes) {
  std::vector<std::string> names;
  for (const Syntax& syntax : syntaxes) names.push_back(syntax.name);
  return {fmt::format("there is no command `{}`", word),
          word.ends_with(".py") ? fmt::format("did you mean `shardlens check {}`?", word)
                                : suggest(word, names, "commands")};
}

SetupError unknown_argument(const std::string& word, const Syntax& syntax) {
  const std::string name = word.substr(0, word.find('='));
  std::vector<std::string> names;
  for (const Option& option : syntax.options) {
    if (!option.is_positional()) names.push_back(option.names().back());
  }
  const bool of_torchrun = name.starts_with("--nproc") || name == "--nnodes";
  const std::string nearest = nearest_choice(of_torchrun ? "--world-size" : name, names);
  std::vector<std::string> help;
  if (!nearest.empty()) help.push_back(fmt::format("did you mean `{}`?", nearest));
  if (syntax.script_arguments) help.emplace_back("the script's own arguments go after `--`");
  help.push_back(fmt::format("`shardlens {} --help` lists the options", syntax.name));
  return {fmt::format("`shardlens {}` does not take `{}`", syntax.name, name),
          fmt::format("{}", fmt::join(help, "\n"))};
}

SetupError usage_error(const CLI::App& app, const CLI::ParseError& error,
                       const std::vector<Syntax>& syntaxes) {
  const auto syntax = std::ranges::find_if(
      syntaxes, [&](const Syntax& each) { return app.got_subcommand(each.name); });
  const std::vector<std::string> strays = app.remaining(true);
  const bool is_stray = !strays.empty() && dynamic_cast<const CLI::ExtrasError*>(&error);
  if (syntax == syntaxes.end()) {
    if (is_stray && !strays.front().starts_with('-'))
      return unknown_command(strays.front(), syntaxes);
    return {error.what(), "`shardlens --help` lists the commands"};
  }
  if (is_stray) return unknown_argument(strays.front(), *syntax);
  return {error.what(), fmt::format("`shardlens {} --help` lists the options", syntax->name)};
}

ExitStatus dispatch(std::vector<std::string> arguments, int (*serve)()) {
  std::vector<Syntax> syntaxes;
  const std::array commands = {
      check_command(),      compare_command(),
      graph_command(),      validate_command(),
      report_command(),     init_command(),
      doctor_command(),     explain_command(),
      serve_command(serve), completion_command(syntaxes),
  };
  CLI::App app(kDescription, "shardlens");
  app.get_formatter()->column_width(28);
  app.get_formatter()->label("SUBCOMMAND", "COMMAND");
  app.set_help_flag("-h,--help", "Print this help");
  app.set_version_flag("--version", "shardlens " SHARDLENS_VERSION, "Print the version");
  app.require_subcommand(0, 1)->footer(kFooter);
  for (const auto& command : commands) add_command(app, syntaxes.emplace_back(command->syntax()));

  const auto script_arguments = take_script_arguments(arguments);
  if (!arguments.empty() && arguments.front() == "help") {
    arguments.erase(arguments.begin());
    arguments.emplace_back("--help");
  }
  std::ranges::reverse(arguments);  // As CLI11 wants them.
  try {
    app.parse(arguments);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return ExitStatus::kClean;
  } catch (const CLI::ParseError& error) {
    throw usage_error(app, error, syntaxes);
  }

  for (std::size_t index = 0; index < commands.size(); ++index) {
    const Syntax& syntax = syntaxes[index];
    if (!app.got_subcommand(syntax.name)) continue;
    if (syntax.script_arguments) {
      *syntax.script_arguments = script_arguments;
    } else if (script_arguments) {
      throw SetupError(fmt::format("`shardlens {}` runs no script", syntax.name),
                       "leave out `--` and what follows it");
    }
    return commands[index]->run();
  }
  write_stderr(app.help());
  return ExitStatus::kFailed;
}

}  // namespace

int run_command_line(std::vector<std::string> arguments, int (*serve)()) {
  Outcome outcome;
  try {
    return static_cast<int>(dispatch(std::move(arguments), serve));
  } catch (const SetupError& error) {
    outcome.failures.push_back(error.failure());
  } catch (const std::exception& error) {
    outcome.failures.push_back({.message = error.what()});
  }
  print_failures(outcome);
  return static_cast<int>(ExitStatus::kFailed);
}

}  // namespace shardlens::cli
