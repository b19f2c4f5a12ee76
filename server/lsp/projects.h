#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "server/lsp/client.h"
#include "server/lsp/connection.h"
#include "server/lsp/sources.h"
#include "server/workspace/configuration.h"

namespace shardlens::lsp {

struct Project {
  Configuration configuration;            ///< The last one that could be read.
  std::optional<CaptureFailure> failure;  ///< Why the present one cannot.
  bool in_workspace = false;              ///< The client's trust covers it.
};

/// The configurations that govern the workspace folders and the open files in them, and whether
/// their code may run. A client without folders has those of its open files.
class Projects {
 public:
  Projects(Connection& connection, const ClientSettings& settings, const Sources& sources)
      : connection_(connection), settings_(settings), sources_(sources) {}

  void add_folder(const std::string& folder);
  void remove_folder(const std::string& folder);
  /// Adds a folder that the user named, outside the workspace.
  void add_loose_folder(const std::string& folder) { loose_folders_.insert(folder); }
  /// The innermost workspace folder that holds `path`; empty if there is none.
  [[nodiscard]] std::string folder_of(const std::string& path) const;

  /// Reads the configurations again.
  void reload();
  /// One for each configuration file, in the order of the workspace folders.
  [[nodiscard]] const std::vector<Project>& all() const { return projects_; }
  /// Where a configuration is, or would be found if it were created.
  [[nodiscard]] std::set<std::string> configuration_files() const;

  /// When the answer is no, asks the user, once, and calls `on_trusted` after a yes.
  bool is_trusted(const Project& project, const std::function<void()>& on_trusted);
  void forget_refusals() { refused_.clear(); }

 private:
  [[nodiscard]] std::vector<std::string> starting_folders() const;
  [[nodiscard]] Project load(const std::string& folder) const;

  Connection& connection_;
  const ClientSettings& settings_;
  const Sources& sources_;
  std::vector<std::string> folders_;
  bool had_folders_ = false;
  std::set<std::string> loose_folders_;
  std::vector<Project> projects_;
  std::set<std::string> trusted_;
  std::set<std::string> asking_;
  std::set<std::string> refused_;
};

/// The cause and the way out, for a pop-up.
std::string message_of(const CaptureFailure& failure);

}  // namespace shardlens::lsp
