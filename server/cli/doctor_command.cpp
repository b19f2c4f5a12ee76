#include <filesystem>
#include <sstream>

#include <fmt/format.h>
#include <unistd.h>

#include "server/analysis/lost_features.h"
#include "server/analysis/wording.h"
#include "server/cli/command.h"
#include "server/cli/output/escape.h"
#include "server/cli/terminal.h"
#include "server/workspace/capture_targets.h"
#include "server/workspace/configuration.h"
#include "server/workspace/files.h"
#include "server/workspace/folders.h"
#include "server/workspace/interpreter.h"
#include "server/workspace/run_messages.h"
#include "server/workspace/suggestion.h"

namespace shardlens::cli {
namespace {

/// Prints a line for each thing examined, as soon as it is known.
class Checklist {
 public:
  void good(std::string_view subject, std::string_view fact) const {
    line(Ink::kGreen, "ok", subject, fact, "");
  }

  /// Something is missing that `check` can do without.
  void lacking(std::string_view subject, std::string_view fact, std::string_view help) const {
    line(Ink::kYellow, "note", subject, fact, help);
  }

  void broken(std::string_view subject, const CaptureFailure& failure) {
    const auto& [file, range] = failure.location;
    const std::string place = file.empty() ? ""
                              : range.begin.line < 1
                                  ? file + ": "
                                  : fmt::format("{}:{}: ", file, range.begin.line);
    line(Ink::kRed, "fault", subject, place + failure.message, failure.help);
    healthy_ = false;
  }

  /// Runs `examine`, whose SetupError is a fault of `subject`.
  template <class Examine>
  void attempt(std::string_view subject, Examine examine) {
    try {
      examine();
    } catch (const SetupError& error) {
      broken(subject, error.failure());
    }
  }

  [[nodiscard]] bool healthy() const { return healthy_; }

 private:
  void line(Ink ink, std::string_view state, std::string_view subject, std::string_view fact,
            std::string_view help) const {
    write_stdout(fmt::format("{} {:14}{}\n", palette_(ink, fmt::format("{:5}", state)), subject,
                             printable(fact)));
    if (!help.empty()) write_stdout(fmt::format("{:20}help: {}\n", "", printable(help)));
  }

  Palette palette_ = Palette::of(STDOUT_FILENO);
  bool healthy_ = true;
};

void examine_targets(const Configuration& configuration, Checklist& list) {
  if (configuration.file.empty()) {
    list.lacking("configuration", "none here or above", "`shardlens init` writes one");
    return;
  }
  list.good("configuration", configuration.file.string());
  for (const auto& [target, settings, location] : configuration.targets) {
    if (!target.script.empty() && !std::filesystem::is_regular_file(target.script)) {
      list.broken("target", {fmt::format("the script {} does not exist", target.script.string()),
                             suggest_path(target.script, "mend the target's `script`"), location});
      continue;
    }
    list.good("target", fmt::format("{}: {} on {}", target.name,
                                    target.script.empty() ? target.module : target.script.string(),
                                    count_of(target.world_size, "rank")));
  }
}

/// Records the module that looks up every target of the worker's patches, and prints their number.
void examine_patches(const Interpreter& interpreter, Checklist& list) {
  const std::vector<CaptureRequest> requests = {
      {.target = {.name = "patches", .module = "shardlens.patching", .cwd = cache_folder()},
       .python = interpreter.path,
       .stages = {.other_ranks = false, .dynamo = false}}};
  const Capture capture = capture_targets(requests, {.use_cache = false}).front();
  const std::vector<LostFeature> lost = lost_features(capture);
  for (const LostFeature& feature : lost) {
    const std::string fact = fmt::format("{}: {}", feature.message, feature.loss);
    if (feature.essential) {
      list.broken("patches", {fact, kHelpWithLostFeature});
    } else {
      list.lacking("patches", fact, kHelpWithLostFeature);
    }
  }
  const auto run = capture.ranks.find(0);
  if (!capture.failures.empty()) {
    list.broken("patches", capture.failures.front());
  } else if (run == capture.ranks.end() || run->second->ending != Trace::Ending::kFinished) {
    list.broken("patches", {"they could not all be looked up in this torch", kHelpWithLostFeature});
  } else if (lost.empty()) {
    list.good("patches", last_line(capture.output));
  }
}

void examine_guard(const WorkerInfo& worker, const Checklist& list) {
  const std::string means = worker.namespaces ? "an overlay in a mount namespace"
                                              : "Python redirection (no mount namespace)";
  if (worker.landlock > 0) {
    list.good("file guard", fmt::format("{}, and Landlock {}", means, worker.landlock));
  } else {
    list.lacking("file guard", means + "; this kernel has no Landlock",
                 "native code that a script calls can still change some files");
  }
  if (worker.seccomp) {
    list.good("inputs", "seccomp reports the files that native code reads");
  } else {
    list.lacking("inputs", "seccomp cannot report the files that native code reads",
                 "runs that load other native code than torch's and NumPy's are not cached");
  }
}

void examine_worker(const Interpreter& interpreter, Checklist& list) {
  const WorkerInfo worker = probe_worker(interpreter.path);
  list.good("torch", fmt::format("{} on Python {}", worker.torch, worker.python));
  examine_patches(interpreter, list);
  examine_guard(worker, list);
}

std::filesystem::path find_on_path(const std::string& program) {
  std::istringstream stream(environment_variable("PATH"));
  for (std::string folder; std::getline(stream, folder, ':');) {
    std::filesystem::path path = std::filesystem::path(folder) / program;
    if (access(path.c_str(), X_OK) == 0) return path;
  }
  return {};
}

void examine_compiler(const Checklist& list) {
  const std::string chosen = environment_variable("CXX");
  const std::string command = chosen.empty() ? "c++" : chosen;
  const std::filesystem::path path = find_on_path(command.substr(0, command.find(' ')));
  if (path.empty()) {
    list.lacking("C++ compiler", fmt::format("`{}` not found; only validation needs it", command),
                 "install g++ or clang++, or name one in CXX");
  } else {
    list.good("C++ compiler", path.string());
  }
}

class DoctorCommand : public Command {
 public:
  Syntax syntax() override {
    return {.name = "doctor",
            .summary = "Examine the configuration, Python and torch, and tell what to mend",
            .options = {{.name = "--python",
                         .help = "The interpreter, or environment, that has your torch",
                         .value = &python_,
                         .value_name = "PATH"}},
            .examples = {"shardlens doctor", "shardlens doctor --python ~/envs/train/bin/python"}};
  }

  ExitStatus run() override {
    Checklist list;
    list.good("shardlens", SHARDLENS_VERSION);
    Configuration configuration{.root = std::filesystem::current_path()};
    list.attempt("configuration", [&] {
      configuration = load_configuration(configuration.root);
      examine_targets(configuration, list);
    });
    list.attempt("interpreter", [&] {
      const Interpreter interpreter = find_interpreter({.command_line = python_,
                                                        .configured = configuration.python,
                                                        .root = configuration.root});
      list.good("interpreter",
                fmt::format("{} (from {})", interpreter.path.string(), interpreter.source));
      list.attempt("torch", [&] { examine_worker(interpreter, list); });
    });
    examine_compiler(list);
    list.attempt("cache", [&] { list.good("cache", cache_folder().string()); });
    return list.healthy() ? ExitStatus::kClean : ExitStatus::kFailed;
  }

 private:
  std::string python_;
};

}  // namespace

std::unique_ptr<Command> doctor_command() { return std::make_unique<DoctorCommand>(); }

}  // namespace shardlens::cli
