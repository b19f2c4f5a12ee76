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
                       .configured = configured});
    }
  }
  return known;
}

}  // namespace

std::string target_id(const Configuration& configuration, const Target& target) {
  return fmt::format("{}:{}", configuration.file.string(), target.name);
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
    const auto first = std::ranges::find_if(
        known_, [&](const KnownTarget& known) { return active_.contains(known.id); });
    if (!known_.empty()) current_ = (first != known_.end() ? *first : known_.front()).id;
  }
  services_.on_change();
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
  if (!target) target = std::make_unique<ActiveTarget>(std::to_string(++started_), services_);
  target->configure(known.configured, python.path);
  return true;
}

void Targets::select(std::string id) {
  current_ = std::move(id);
  std::erase(chosen_, current_);
  chosen_.insert(chosen_.begin(), current_);
  reconcile();
}

void Targets::follow(const std::string& path) {
  const ActiveTarget* target = running(path);
  for (const auto& [id, active] : active_) {
    if (active.get() == target) current_ = id;
  }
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
