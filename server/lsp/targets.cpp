#include "server/lsp/targets.h"

#include <algorithm>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "server/workspace/interpreter.h"

namespace shardlens::lsp {
namespace {

/// Project by project, each in the order of its file.
std::vector<KnownTarget> list_targets(const std::vector<Project>& projects) {
  std::multiset<std::string> plain_names;
  for (const Project& project : projects) {
    for (const auto& each : project.configuration.targets) plain_names.insert(each.target.name);
  }
  std::vector<KnownTarget> known;
  std::set<std::string> taken;
  for (const Project& project : projects) {
    const Configuration& configuration = project.configuration;
    for (const ConfiguredTarget& configured : configuration.targets) {
      const std::string& plain = configured.target.name;
      std::string name = plain;
      if (plain_names.count(plain) > 1) name = configuration.root.filename() / plain;
      if (!taken.insert(name).second) name = configuration.root / plain;
      known.push_back({.id = target_id(configuration, configured.target),
                       .name = name,
                       .configured = configured,
                       .configuration_file = configuration.file});
    }
  }
  return known;
}

}  // namespace

std::string target_id(const Configuration& configuration, const Target& target) {
  return fmt::format("{}:{}", configuration.file.string(), target.name);
}

Targets::Targets(Projects& projects, const ClientSettings& settings,
                 ActiveTarget::Services services)
    : projects_(projects), settings_(settings), services_(std::move(services)) {
  for (const Choice& choice : recall_choices()) {
    chosen_.push_back(choice.target);
    ranks_.emplace(choice.target, choice.rank);
  }
}

void Targets::reconcile() {
  known_ = list_targets(projects_.all());
  std::set<std::string> kept;
  auto next = known_.begin();
  for (const Project& project : projects_.all()) {
    if (project.configuration.targets.empty()) continue;
    const bool trusted = projects_.is_trusted(project, [this] { reconcile(); });
    std::vector<KnownTarget*> own;
    for (; own.size() < project.configuration.targets.size(); ++next) {
      next->trusted = trusted;
      own.push_back(&*next);
    }
    if (!trusted) continue;
    for (KnownTarget* known : wanted_among(own)) {
      if (keep_active(*known, project.configuration)) kept.insert(known->id);
    }
  }
  std::erase_if(active_, [&](const auto& entry) { return !kept.contains(entry.first); });

  const KnownTarget* was = current();
  if (was == nullptr || (was->trusted && !was->failure && !active_.contains(current_))) {
    find_current();
  }
  settle_focus();
  services_.on_change();
}

void Targets::find_current() {
  if (known_.empty()) return;
  for (const Choice& choice : recall_choices()) {
    if (!active_.contains(choice.target)) continue;
    // An editor that comes back to the same file has not turned away from this choice.
    if (focused_.empty() || focused_ == choice.file) {
      focused_ = choice.file;
      focus_settled_ = true;
    }
    current_ = choice.target;
    return;
  }
  const auto first = std::ranges::find_if(
      known_, [&](const KnownTarget& known) { return active_.contains(known.id); });
  current_ = (first != known_.end() ? *first : known_.front()).id;
}

std::vector<KnownTarget*> Targets::wanted_among(std::vector<KnownTarget*> targets) const {
  std::ranges::stable_sort(targets, {}, [&](const KnownTarget* known) {
    return std::ranges::find(chosen_, known->id) - chosen_.begin();
  });
  std::vector<KnownTarget*> wanted;
  std::set<std::string> scripts;
  for (KnownTarget* known : targets) {
    const std::string script = known->configured.target.script;
    const bool is_open = services_.sources.document(script) != nullptr;
    if (scripts.insert(script).second && (wanted.empty() || is_open)) wanted.push_back(known);
  }
  return wanted;
}

bool Targets::keep_active(KnownTarget& known, const Configuration& configuration) {
  Interpreter python;
  try {
    python = find_interpreter({.configured = configuration.python,
                               .editor = settings_.python,
                               .root = configuration.root});
  } catch (const SetupError& error) {
    known.failure = error.failure();
    if (known.failure->location.file.empty()) known.failure->location = known.configured.location;
    return false;
  }
  std::unique_ptr<ActiveTarget>& target = active_[known.id];
  if (!target) {
    target = std::make_unique<ActiveTarget>(std::to_string(++started_), services_);
    const int rank = ranks_[known.id];
    if (rank < known.configured.target.world_size) target->select_rank(rank);
  }
  target->configure(known.configured, python.path);
  return true;
}

void Targets::select(std::string id) {
  current_ = std::move(id);
  std::erase(chosen_, current_);
  chosen_.insert(chosen_.begin(), current_);
  focus_settled_ = true;
  remember_current();
  reconcile();
}

void Targets::select_rank(int rank) {
  ranks_[current_] = rank;
  remember_current();
  active_.at(current_)->select_rank(rank);
}

void Targets::focus(const std::string& path) {
  if (path == focused_) return;
  focused_ = path;
  focus_settled_ = false;
  settle_focus();
}

void Targets::settle_focus() {
  if (focus_settled_) return;
  const std::vector<ActiveTarget*> targets = active();
  const auto starts_it = std::ranges::find_if(
      targets, [&](const ActiveTarget* target) { return target->target().script == focused_; });
  const ActiveTarget* target = starts_it != targets.end() ? *starts_it : running(focused_);
  // A script may be about to be opened, and the current target about to import the file.
  const ActiveTarget* now = active_current();
  const bool may_import_it =
      now != nullptr && now != target && !now->idle() && now->fullest_verdict() == nullptr;
  if (target == nullptr || (starts_it == targets.end() && (is_script(focused_) || may_import_it))) {
    return;
  }
  focus_settled_ = true;
  make_current(target);
}

void Targets::follow(const std::string& path) { make_current(running(path)); }

void Targets::make_current(const ActiveTarget* target) {
  for (const auto& [id, active] : active_) {
    if (active.get() != target || id == current_) continue;
    current_ = id;
    remember_current();
    services_.on_change();
  }
}

void Targets::remember_current() const {
  const auto rank = ranks_.find(current_);
  remember_choice({current_, rank == ranks_.end() ? 0 : rank->second, focused_});
}

void Targets::stop_all() {
  active_.clear();
  known_.clear();
}

const KnownTarget* Targets::current() const {
  const auto found = std::ranges::find(known_, current_, &KnownTarget::id);
  return found == known_.end() ? nullptr : &*found;
}

ActiveTarget* Targets::active_current() const {
  const auto found = active_.find(current_);
  return found == active_.end() ? nullptr : found->second.get();
}

std::vector<ActiveTarget*> Targets::active() const {
  std::vector<ActiveTarget*> targets;
  for (const auto& [id, target] : active_) {
    targets.insert(id == current_ ? targets.begin() : targets.end(), target.get());
  }
  return targets;
}

ActiveTarget* Targets::with_key(const std::string& key) const {
  for (const auto& [id, target] : active_) {
    if (target->key() == key) return target.get();
  }
  return nullptr;
}

ActiveTarget* Targets::running(const std::string& path) const {
  for (ActiveTarget* target : active()) {
    if (target->runs(path)) return target;
  }
  return nullptr;
}

bool Targets::is_script(const std::string& path) const {
  return std::ranges::any_of(
      known_, [&](const KnownTarget& known) { return known.configured.target.script == path; });
}

}  // namespace shardlens::lsp
