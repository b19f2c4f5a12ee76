#include <fmt/format.h>

#include "server/cli/command.h"
#include "server/cli/terminal.h"

namespace shardlens::cli {
namespace {

bool takes_value(const Option& option) { return !std::holds_alternative<bool*>(option.value); }

bool takes_file(const Option& option) {
  return option.name == "TARGET" || option.value_name == "FILE" || option.value_name == "PATH";
}

std::string words_of(const Option& option) {
  return fmt::format("{}",
                     fmt::join(option.choices.empty() ? option.suggestions : option.choices, " "));
}

/// As one word, in the same way for all three shells.
std::string shell_word(std::string_view text) {
  std::string word = "'";
  for (const char character : text) word += character == '\'' ? R"('\'')" : std::string{character};
  return word + "'";
}

std::string bash_case(const Syntax& command) {
  std::vector<std::string> flags = {"--help"};
  std::string values;
  std::string positional = "words=";
  for (const Option& option : command.options) {
    const std::string offer =
        takes_file(option) ? "files=1" : "words=" + shell_word(words_of(option));
    if (option.is_positional()) {
      positional = offer;
      continue;
    }
    const std::vector<std::string> names = option.names();
    flags.insert(flags.end(), names.begin(), names.end());
    if (takes_value(option))
      values += fmt::format("      {}) {} ;;\n", fmt::join(names, "|"), offer);
  }
  return fmt::format(
      "    {}) case $previous in\n{}"
      "      *) if [[ $current == -* ]]; then words='{}'; else {}; fi ;;\n    esac ;;\n",
      command.name, values, fmt::join(flags, " "), positional);
}

std::string bash_script(const std::vector<Syntax>& commands) {
  std::string names;
  std::string cases;
  for (const Syntax& command : commands) {
    names += command.name + ' ';
    cases += bash_case(command);
  }
  return fmt::format(R"(_shardlens() {{
  local current=${{COMP_WORDS[COMP_CWORD]}} previous=${{COMP_WORDS[COMP_CWORD-1]}} words='' files=''
  if ((COMP_CWORD == 1)); then
    words='{}--help --version'
  else case ${{COMP_WORDS[1]}} in
{}  esac fi
  if [[ $files ]]; then compopt -o default; fi
  COMPREPLY=($(compgen -W "$words" -- "$current"))
}}
complete -F _shardlens shardlens
)",
                     names, cases);
}

std::string zsh_case(const Syntax& command) {
  std::string text = fmt::format("    {}) _arguments '--help[Print this help]'", command.name);
  for (const Option& option : command.options) {
    const std::string words = words_of(option);
    const std::string action = takes_file(option) ? "_files"
                               : words.empty()    ? " "
                                                  : "(" + words + ")";
    for (const std::string& name : option.names()) {
      const std::string specification =
          option.is_positional() ? fmt::format("*:{}:{}", name, action)
          : takes_value(option)  ? fmt::format("{}[{}]:value:{}", name, option.help, action)
                                 : fmt::format("{}[{}]", name, option.help);
      text += " \\\n      " + shell_word(specification);
    }
  }
  return text + " ;;\n";
}

std::string zsh_script(const std::vector<Syntax>& commands) {
  std::string names;
  std::string cases;
  for (const Syntax& command : commands) {
    names += fmt::format("    {}\n", shell_word(command.name + ':' + command.summary));
    cases += zsh_case(command);
  }
  return fmt::format(R"(#compdef shardlens
_shardlens() {{
  local -a subcommands=(
{}  )
  if ((CURRENT == 2)); then
    _describe command subcommands
    return
  fi
  shift words
  ((CURRENT--))
  case $words[1] in
{}  esac
}}
if [[ $funcstack[1] == _shardlens ]]; then _shardlens "$@"; else compdef _shardlens shardlens; fi
)",
                     names, cases);
}

std::string fish_script(const std::vector<Syntax>& commands) {
  std::string text = "complete -c shardlens -f\n";
  for (const Syntax& command : commands) {
    text += fmt::format("complete -c shardlens -n __fish_use_subcommand -a {} -d {}\n",
                        command.name, shell_word(command.summary));
    for (const Option& option : command.options) {
      text +=
          fmt::format("complete -c shardlens -n '__fish_seen_subcommand_from {}'", command.name);
      if (!option.is_positional()) {
        for (const std::string& name : option.names()) {
          text += name.starts_with("--") ? " -l " + name.substr(2) : " -s " + name.substr(1);
        }
        text += fmt::format("{} -d {}", takes_value(option) ? " -r" : "", shell_word(option.help));
      }
      text +=
          takes_file(option) ? " -F\n" : fmt::format(" -f -a {}\n", shell_word(words_of(option)));
    }
  }
  return text;
}

class CompletionCommand : public Command {
 public:
  explicit CompletionCommand(const std::vector<Syntax>& commands) : commands_(commands) {}

  Syntax syntax() override {
    return {
        .name = "completion",
        .summary = "Print the completion script of a shell",
        .options = {{.name = "SHELL",
                     .help = "bash, zsh or fish",
                     .value = &shell_,
                     .choices = {"bash", "zsh", "fish"},
                     .required = true}},
        .examples = {"source <(shardlens completion bash)", "source <(shardlens completion zsh)",
                     "shardlens completion fish | source"}};
  }

  ExitStatus run() override {
    const auto script = shell_ == "bash" ? bash_script : shell_ == "zsh" ? zsh_script : fish_script;
    write_stdout(script(commands_));
    return ExitStatus::kClean;
  }

 private:
  const std::vector<Syntax>& commands_;
  std::string shell_;
};

}  // namespace

std::unique_ptr<Command> completion_command(const std::vector<Syntax>& commands) {
  return std::make_unique<CompletionCommand>(commands);
}

}  // namespace shardlens::cli
