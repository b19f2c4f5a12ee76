#include "server/workspace/run_messages.h"

#include <algorithm>
#include <array>
#include <set>
#include <sstream>
#include <utility>
#include <variant>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "server/trace/notation.h"
#include "server/workspace/files.h"
#include "server/workspace/worker_environment.h"

namespace shardlens {

using nlohmann::json;

namespace {

constexpr std::array<const char*, 4> kJobNames = {"record", "dynamo", "export", "validate"};

json options_of(const RunSpec& spec, const std::filesystem::path& cache) {
  json options = json::object();
  if (spec.job == Job::kExport || spec.job == Job::kValidate) {
    if (!spec.target.model.empty()) options["model"] = spec.target.model;
    if (!spec.target.reference.empty()) options["reference"] = spec.target.reference;
  }
  if (spec.job == Job::kValidate) {
    std::error_code ignored;
    std::filesystem::create_directories(cache / "backend", ignored);
    options["cache"] = (cache / "backend").string();
  }
  for (const auto& [name, value] : spec.options) {
    options[name] = std::visit([](const auto& plain) { return json(plain); }, value);
  }
  return options;
}

/// The innermost line of the user's code in an `exit` message's stack.
Location place_of(const json& stack, const Trace* trace) {
  if (trace == nullptr) return {};
  for (const json& frame : stack) {
    const auto file =
        std::ranges::find(trace->files, frame.at(0).get<std::string>(), &SourceFile::path);
    if (file == trace->files.end()) continue;
    const int number = frame.at(1);
    std::istringstream lines(file->text);
    std::string line;
    for (int count = 0; count < number && std::getline(lines, line); ++count) {
    }
    const int end = static_cast<int>(line.find_last_not_of(" \t\r") + 1);
    const int begin = static_cast<int>(std::min<std::size_t>(line.find_first_not_of(" \t"), end));
    return {file->path, {{number, begin}, {number, end}}};
  }
  return {};
}

CaptureFailure explain_exit(const json& message, const RunSpec& spec, std::string_view output) {
  const std::string cause = message.at("cause");
  if (cause == "timeout") {
    return {fmt::format("the script did not end within {:g} s", spec.target.timeout),
            "raise the target's `timeout`, or give it arguments with which the script ends"};
  }
  if (cause == "memory") {
    return {fmt::format("the script passed its memory limit of {}",
                        spell_bytes(message.at("limit").get<std::int64_t>())),
            "raise the target's `memory-limit`, or give it arguments that load less data"};
  }
  const std::string last = last_line(output);
  if (cause == "exited") {
    return {fmt::format("the script's process exited early, with status {}{}",
                        message.at("status").get<int>(), last.empty() ? "" : ": " + last),
            "look for an exit in native code or in another thread, and have the script return"};
  }
  const std::string signal = message.at("signal");
  if (signal == "SIGKILL" || signal == "SIGTERM") {
    return {fmt::format("the script's process was killed by {}", signal),
            "if nobody killed it, the machine ran out of memory: load less data"};
  }
  return {fmt::format("the script crashed the interpreter with {}", signal),
          "look for native code here; if it works under torchrun, it may need a GPU or real data, "
          "so give the target `args` or `env` that leave it out"};
}

}  // namespace

std::string run_message(RunId id, const RunSpec& spec, const std::filesystem::path& cache) {
  const Target& target = spec.target;
  const bool own_args = spec.job == Job::kValidate && target.validate_args;
  json message = {
      {"type", "run"},
      {"id", id},
      {"job", kJobNames.at(static_cast<std::size_t>(spec.job))},
      {"rank", spec.rank},
      {"world_size", target.world_size},
      {"args", own_args ? *target.validate_args : target.args},
      {"env", target.env},
      {"launcher", target.launcher},
      {"gpu_name", target.device.name},
      {"gpu_memory", target.device.memory},
      {"gpu_capability", target.device.capability},
      {"gpu_multiprocessors", target.device.multiprocessors},
      {"gpus_per_host", target.device.per_host},
      {"cwd", target.cwd.string()},
      {"roots", json::array()},
      {"buffers", json::object()},
      {"steps", target.steps},
      {"timeout", target.timeout},
      {"memory_limit", target.memory_limit},
      {"allow_network", target.allow_network},
      {"options", options_of(spec, cache)},
      {"ranks", spec.ranks},
      {"groups", target.groups},
      {"library_loops", spec.library_loops},
      {"snapshot", spec.snapshot},
      {"resume", spec.resume},
  };
  if (target.module.empty()) {
    message["script"] = target.script.string();
  } else {
    message["module"] = target.module;
  }
  if (!uses_gpus(spec)) message["env"].erase("CUDA_VISIBLE_DEVICES");
  for (const auto& root : target.roots) message["roots"].push_back(root.string());
  for (const auto& [path, text] : spec.buffers) message["buffers"][path] = *text;
  return message.dump(-1, ' ', false, json::error_handler_t::replace);
}

std::string cancel_message(RunId id) { return json{{"type", "cancel"}, {"id", id}}.dump(); }

bool RunReceiver::take_records(const json& records) {
  reader_.add_all(records);
  return reader_.take_mark() && !reader_.ended();
}

void RunReceiver::take_output(const json& message) { result_.output = message.at("text"); }

void RunReceiver::take_inputs(const json& message) {
  std::set<std::string> sources;
  if (const auto whole = trace()) {
    for (const SourceFile& file : whole->files) sources.insert(file.path);
  }
  if (!spec_.target.script.empty()) sources.insert(spec_.target.script.string());
  result_.repeatable = message.at("complete");
  const auto add = [&](Input::Kind kind, const std::string& path, bool existed) {
    Input input = stamp_input(kind, path, spec_.buffers);
    const bool from_disk = kind != Input::Kind::kSource || !spec_.buffers.contains(path);
    if ((input.stamp != 0) != existed || (from_disk && changed_since(input, started_))) {
      result_.repeatable = false;
      input.stamp = Input::kUnsure;
    }
    result_.inputs.push_back(std::move(input));
  };
  for (const std::string& path : sources) add(Input::Kind::kSource, path, true);
  for (const std::string path : message.at("found")) {
    if (!sources.contains(path)) add(Input::Kind::kEntry, path, true);
  }
  for (const json& path : message.at("missing")) add(Input::Kind::kEntry, path, false);
  for (const json& path : message.at("listed")) add(Input::Kind::kListing, path, true);
  for (const auto& [field, kind] : {std::pair("searched", Input::Kind::kPackages),
                                    {"variables", Input::Kind::kVariable},
                                    {"environment", Input::Kind::kEnvironment}}) {
    for (const json& name : message.value(field, json::array())) {
      result_.inputs.push_back(stamp_input(kind, name));
    }
  }
}

std::shared_ptr<const Trace> RunReceiver::trace() {
  return reader_.begun() ? reader_.snapshot() : nullptr;
}

RunResult RunReceiver::finish(const json& message) {
  result_.trace = trace();
  result_.timed_out = message.at("cause") == "timeout";
  if (!reader_.ended()) {
    result_.failure = explain_exit(message, spec_, result_.output);
    result_.failure->location = place_of(message.value("stack", json()), result_.trace.get());
  }
  result_.repeatable = result_.repeatable && reader_.ended() && !result_.timed_out;
  return std::move(result_);
}

RunResult RunReceiver::fail(CaptureFailure failure) {
  return {.trace = trace(), .output = std::move(result_.output), .failure = std::move(failure)};
}

std::string last_line(std::string_view text) {
  constexpr std::size_t kMaxBytes = 300;
  text = text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
  text.remove_prefix(text.rfind('\n') + 1);
  std::size_t size = std::min(text.size(), kMaxBytes);
  while (size > 0 && size < text.size() && (text[size] & 0xC0) == 0x80) --size;
  return std::string(text.substr(0, size));
}

}  // namespace shardlens
