#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/lsp/active_target.h"
#include "server/lsp/choices.h"
#include "server/lsp/projects.h"

namespace shardlens::lsp {

/// A target of one of the projects.
struct KnownTarget {
  std::string id;    ///< Stays the same while its configuration file and name do.
  std::string name;  ///< Unique among all projects.
  ConfiguredTarget configured;
  std::filesystem::path configuration_file;
  bool trusted = false;
  std::optional<CaptureFailure> failure;  ///< Why it cannot be started.
};

std::string target_id(const Configuration& configuration, const Target& target);

/// Decides which targets are kept captured, and which target and rank every view and command is
/// about. docs/lsp.md gives the rule.
class Targets {
 public:
  Targets(Projects& projects, const ClientSettings& settings, ActiveTarget::Services services);

  /// Starts, changes and stops captures to suit the projects and the open files.
  void reconcile();
  /// Makes a target current.
  void select(std::string id);
  /// Of the current target, which must be captured.
  void select_rank(int rank);
  /// The user has turned to this file. Its target becomes current, as soon as that is known.
  void focus(const std::string& path);
  /// Call it after each change.
  void settle_focus();
  /// The user acts on this file. The current target stays if it runs the file too.
  void follow(const std::string& path);
  void stop_all();

  [[nodiscard]] const std::vector<KnownTarget>& known() const { return known_; }
  /// Null when there is no target.
  [[nodiscard]] const KnownTarget* current() const;
  [[nodiscard]] const std::string& focused() const { return focused_; }
  /// Null when that is not captured.
  [[nodiscard]] ActiveTarget* active_current() const;
  /// The current one first.
  [[nodiscard]] std::vector<ActiveTarget*> active() const;
  [[nodiscard]] ActiveTarget* with_key(const std::string& key) const;
  /// The target whose results a file shows; null when none runs it.
  [[nodiscard]] ActiveTarget* running(const std::string& path) const;
  /// Whether any target, captured or not, starts with this file.
  [[nodiscard]] bool is_script(const std::string& path) const;

 private:
  [[nodiscard]] std::vector<KnownTarget*> wanted_among(std::vector<KnownTarget*> targets) const;
  void make_current(const ActiveTarget* target);
  void remember_current() const;
  /// The remembered one that is captured, else the first.
  void find_current();
  /// False when it cannot be started.
  bool keep_active(KnownTarget& known, const Configuration& configuration);

  Projects& projects_;
  const ClientSettings& settings_;
  ActiveTarget::Services services_;
  std::vector<KnownTarget> known_;
  std::map<std::string, std::unique_ptr<ActiveTarget>> active_;  ///< By id.
  std::vector<std::string> chosen_;                              ///< Ids, the latest choice first.
  std::map<std::string, int> ranks_;                             ///< The chosen ones, by id.
  std::string current_;
  std::string focused_;
  bool focus_settled_ = true;
  std::uint64_t started_ = 0;
};

}  // namespace shardlens::lsp
