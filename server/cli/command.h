#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace shardlens::cli {

enum class ExitStatus : std::uint8_t {
  kClean = 0,
  kFindings = 1,  ///< There are findings at `--fail-on` or above.
  kFailed = 2,    ///< shardlens could not do its job.
};

/// A flag, an option or a positional argument. Parsing, `--help` and shell completion all come
/// from this description.
struct Option {
  /// "--format", "-o,--output", or for a positional argument "TARGET".
  std::string name;
  std::string help;
  /// Where the value goes. What a string holds beforehand is its default. A bool is a flag, and a
  /// vector takes several values.
  std::variant<bool*, int*, std::optional<int>*, std::string*, std::vector<int>*,
               std::vector<std::string>*>
      value;
  std::string value_name;                ///< "N"; "FILE" and "PATH" are completed as files.
  std::vector<std::string> choices;      ///< The only values allowed; empty for any.
  std::vector<std::string> suggestions;  ///< What the shell offers when there are no choices.
  bool required = false;
  std::string needs;  ///< An earlier option without which this one makes no sense.

  [[nodiscard]] bool is_positional() const { return !name.starts_with('-'); }
  /// "-o" and "--output".
  [[nodiscard]] std::vector<std::string> names() const {
    const std::size_t comma = name.find(',');
    if (comma == std::string::npos) return {name};
    return {name.substr(0, comma), name.substr(comma + 1)};
  }
};

struct Syntax {
  std::string name;
  std::string summary;  ///< One line, with no full stop.
  std::vector<Option> options;
  std::vector<std::string> examples;  ///< Whole command lines.
  /// Receives what follows `--`; null for a command that runs no script.
  std::optional<std::vector<std::string>>* script_arguments = nullptr;
};

class Command {
 public:
  virtual ~Command() = default;

  /// Its options point into this command.
  virtual Syntax syntax() = 0;
  /// Runs once the options are filled in. May throw SetupError.
  virtual ExitStatus run() = 0;
};

std::unique_ptr<Command> serve_command(int (*serve)());
std::unique_ptr<Command> check_command();
std::unique_ptr<Command> compare_command();
std::unique_ptr<Command> graph_command();
std::unique_ptr<Command> validate_command();
std::unique_ptr<Command> report_command();
std::unique_ptr<Command> init_command();
std::unique_ptr<Command> doctor_command();
std::unique_ptr<Command> explain_command();
/// `commands` is read when the command runs.
std::unique_ptr<Command> completion_command(const std::vector<Syntax>& commands);

}  // namespace shardlens::cli
