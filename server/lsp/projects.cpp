#include "server/lsp/projects.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "server/lsp/editor_wording.h"
#include "server/workspace/files.h"
#include "server/workspace/trust.h"

namespace shardlens::lsp {

namespace fs = std::filesystem;

void Projects::add_folder(const std::string& folder) {
  if (std::ranges::find(folders_, folder) == folders_.end()) folders_.push_back(folder);
  had_folders_ = true;
}

void Projects::remove_folder(const std::string& folder) { std::erase(folders_, folder); }

std::string Projects::folder_of(const std::string& path) const {
  std::string innermost;
  for (const std::string& folder : folders_) {
    if (is_within(path, folder) && folder.size() > innermost.size()) innermost = folder;
  }
  return innermost;
}

std::vector<std::string> Projects::starting_folders() const {
  std::set<std::string> others = loose_folders_;
  for (const auto& [path, document] : sources_.documents()) {
    if (!had_folders_ || !folder_of(path).empty()) others.insert(fs::path(path).parent_path());
  }
  std::vector<std::string> folders = folders_;
  folders.insert(folders.end(), others.begin(), others.end());
  return folders;
}

Project Projects::load(const std::string& folder) const {
  Project project;
  try {
    project.configuration = load_configuration(folder);
  } catch (const SetupError& error) {
    project.failure = error.failure();
    project.configuration.file = error.failure().location.file;
    for (const Project& earlier : projects_) {
      if (earlier.configuration.file == project.configuration.file) {
        project.configuration = earlier.configuration;
      }
    }
  }
  project.in_workspace = !had_folders_ || !folder_of(folder).empty();
  return project;
}

void Projects::reload() {
  std::vector<Project> projects;
  std::set<fs::path> files;
  for (const std::string& folder : starting_folders()) {
    Project project = load(folder);
    const fs::path& file = project.configuration.file;
    if ((file.empty() && !project.failure) || !files.insert(file).second) continue;
    projects.push_back(std::move(project));
  }
  projects_ = std::move(projects);
}

std::set<std::string> Projects::configuration_files() const {
  std::set<std::string> files;
  for (fs::path folder : starting_folders()) {
    while (files.insert(folder / "shardlens.toml").second) {
      files.insert(folder / "pyproject.toml");
      folder = folder.parent_path();
    }
  }
  return files;
}

bool Projects::is_trusted(const Project& project, const std::function<void()>& on_trusted) {
  const std::string root = project.configuration.root;
  if ((settings_.trusted && project.in_workspace) || trusted_.contains(root)) return true;
  if (TrustStore().is_trusted(root)) return true;
  if (refused_.contains(root) || !asking_.insert(root).second) return false;

  static const std::string kYes = "Trust and run";
  const std::string question = fmt::format(
      "shardlens runs the Python code in {} to show its sharding. Do you trust this folder?", root);
  connection_.ask(question, {kYes, "Not now"}, [this, root, on_trusted](const std::string& answer) {
    asking_.erase(root);
    if (answer != kYes) {
      refused_.insert(root);
      return;
    }
    trusted_.insert(root);
    try {
      TrustStore().trust(root);
    } catch (const SetupError& error) {
      connection_.show(MessageType::kWarning, message_of(error.failure()));
    }
    on_trusted();
  });
  return false;
}

std::string message_of(const CaptureFailure& failure) {
  if (failure.help.empty()) return fmt::format("shardlens: {}", failure.message);
  return fmt::format("shardlens: {}\nhelp: {}", failure.message, help_in_editor(failure.help));
}

}  // namespace shardlens::lsp
