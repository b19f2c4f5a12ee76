#include "server/workspace/worker_environment.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <span>
#include <sstream>
#include <string_view>
#include <system_error>

#include "server/workspace/files.h"

extern "C" char** environ;

namespace shardlens {

namespace {

/// Variables that tell shells, terminals, editors and CI jobs apart, and that no library acts on.
constexpr std::array<std::string_view, 15> kSessionVariables = {
    "TERM",     "TERMINFO", "TERMINFO_DIRS", "_",   "SHLVL", "PWD",  "OLDPWD",   "DISPLAY",
    "WINDOWID", "COLUMNS",  "LINES",         "STY", "PS1",   "PATH", "LS_COLORS"};
constexpr std::array<std::string_view, 21> kSessionPrefixes = {
    "TERM_",          "COLORTERM",    "NO_COLOR", "SSH_",        "TMUX",        "VSCODE_",
    "NVIM",           "KITTY_",       "WEZTERM_", "ITERM_",      "XDG_SESSION", "DBUS_",
    "GNOME_",         "GITHUB_",      "GIT_",     "WSL_INTEROP", "PRE_COMMIT",  "INVOCATION_ID",
    "JOURNAL_STREAM", "CODE_SERVER_", "ELECTRON_"};

/// Of the loader, libc, Python, its version managers, torch and the libraries in it, and NumPy.
constexpr std::array<std::string_view, 28> kNativePrefixes = {
    "LD_",   "DYLD_",  "GLIBC_", "MALLOC_", "LANG",  "LC_",       "TZ",
    "HOME",  "PYTHON", "PYENV_", "ASDF_",   "MISE_", "TORCH",     "PYTORCH",
    "ATEN_", "C10_",   "GLOO_",  "NCCL_",   "CUDA_", "CUBLAS",    "CUDNN_",
    "OMP_",  "KMP_",   "MKL",    "ONEDNN_", "DNNL_", "OPENBLAS_", "NPY_"};

bool starts_with_any(std::string_view name, std::span<const std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return name.starts_with(prefix); });
}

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

bool is_about_the_session(std::string_view name) {
  return std::ranges::count(kSessionVariables, name) > 0 || starts_with_any(name, kSessionPrefixes);
}

bool is_read_natively(std::string_view name) { return starts_with_any(name, kNativePrefixes); }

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
