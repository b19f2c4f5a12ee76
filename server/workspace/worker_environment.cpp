#include "server/workspace/worker_environment.h"

#include <filesystem>
#include <sstream>
#include <string_view>
#include <system_error>

#include "server/workspace/files.h"

extern "C" char** environ;

namespace shardlens {

namespace {

/// The loader, Python and torch read these before any script runs.
bool is_read_at_start(std::string_view name) {
  if (name == "PYTHONPATH" || name.find("NCCL") != std::string_view::npos) return false;
  for (const std::string_view prefix : {"LD_", "DYLD_", "PYTHON", "TORCH", "PYTORCH"}) {
    if (name.starts_with(prefix)) return true;
  }
  return false;
}

bool holds_installed_packages(const std::filesystem::path& folder) {
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().extension() == ".dist-info") return true;
  }
  return false;
}

/// The folders of the target's PYTHONPATH that pip has filled, each followed by a colon. torch
/// looks for optional packages while it is imported. The user's own code joins the path in the run.
std::string package_folders(const Target& target) {
  const auto path = target.env.find("PYTHONPATH");
  std::istringstream entries(path == target.env.end() ? "" : path->second);
  std::string folders;
  for (std::string entry; std::getline(entries, entry, ':');) {
    const std::filesystem::path folder = target.cwd / entry;
    if (!entry.empty() && holds_installed_packages(folder)) folders += folder.string() + ':';
  }
  return folders;
}

}  // namespace

Environment inherited_environment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::size_t equals = text.find('=');
    if (equals != std::string_view::npos) {
      environment.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return environment;
}

Environment start_up_variables(const RunSpec& spec) {
  Environment variables;
  // Sets iterate in the same order each time, so that a result can be repeated.
  if (environment_variable("PYTHONHASHSEED").empty()) variables["PYTHONHASHSEED"] = "0";
  for (const auto& [name, value] : spec.target.env) {
    if (is_read_at_start(name) || name == "CUDA_VISIBLE_DEVICES") variables[name] = value;
  }
  if (std::string path = package_folders(spec.target); !path.empty()) {
    path += environment_variable("PYTHONPATH");
    if (path.ends_with(':')) path.pop_back();
    variables["PYTHONPATH"] = path;
  }
  if (!uses_gpus(spec)) variables["CUDA_VISIBLE_DEVICES"] = "";
  return variables;
}

bool uses_gpus(const RunSpec& spec) {
  const auto device = spec.options.find("device");
  return spec.job == Job::kValidate && device != spec.options.end() &&
         device->second == JobOptions::mapped_type("cuda");
}

}  // namespace shardlens
