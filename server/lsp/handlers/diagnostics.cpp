#include "server/lsp/handlers/diagnostics.h"

#include <algorithm>
#include <set>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "server/lsp/editor_wording.h"
#include "server/lsp/routes.h"

namespace shardlens::lsp {
namespace {

int severity_number(Severity severity) {
  constexpr int kError = 1;
  constexpr int kWarning = 2;
  constexpr int kInformation = 3;
  if (severity == Severity::kError) return kError;
  return severity == Severity::kWarning ? kWarning : kInformation;
}

/// Why a configuration cannot be read, or a target not started.
std::vector<CaptureFailure> setup_failures(const Session& session) {
  std::vector<CaptureFailure> failures;
  for (const Project& project : session.projects.all()) {
    if (project.failure) failures.push_back(*project.failure);
  }
  for (const KnownTarget& known : session.targets.known()) {
    if (known.failure) failures.push_back(*known.failure);
  }
  return failures;
}

bool repeats(const PlacedFinding& later, const PlacedFinding& earlier) {
  const Diagnostic& one = later.finding.diagnostic;
  const Diagnostic& other = earlier.finding.diagnostic;
  const bool superseded =
      later.finding.carried && later.finding.provenance != earlier.finding.provenance;
  return later.place.range == earlier.place.range && one.rule == other.rule &&
         (superseded || one.message == other.message);
}

/// Sends each file's diagnostics when they, or the file, have changed.
class DiagnosticsPublisher {
 public:
  void operator()(Session& session) {
    std::map<std::string, Json> now;
    for (const auto& [path, findings] : placed_findings(session)) {
      Json& params = now[session.sources.uri_of(path)];
      for (const PlacedFinding& placed : findings) {
        params["diagnostics"].push_back(diagnostic_json(session, placed));
      }
    }
    for (const auto& [path, document] : session.sources.documents()) {
      // An empty list tells a client that waits for one that this version is clean.
      const ActiveTarget* target = session.targets.running(path);
      const bool judged = target != nullptr && target->idle() && !target->is_outdated();
      if (!now.contains(document.uri) && !judged) continue;
      now[document.uri].emplace("diagnostics", Json::array());
      now[document.uri]["version"] = document.version;
    }

    if (session.client.only_pulls_diagnostics && session.client.refreshes_diagnostics) {
      if (now != sent_) session.connection.request("workspace/diagnostic/refresh", nullptr);
    } else {
      push_changes(session, now);
    }
    sent_ = std::move(now);
  }

 private:
  void push_changes(Session& session, const std::map<std::string, Json>& now) const {
    for (const auto& [uri, params] : sent_) {
      if (now.contains(uri) || params["diagnostics"].empty()) continue;
      send(session, uri, {{"diagnostics", Json::array()}});
    }
    for (const auto& [uri, params] : now) {
      const auto before = sent_.find(uri);
      if (before == sent_.end() || before->second != params) send(session, uri, params);
    }
  }

  static void send(Session& session, const std::string& uri, Json params) {
    params["uri"] = uri;
    session.connection.notify("textDocument/publishDiagnostics", std::move(params));
  }

  std::map<std::string, Json> sent_;
};

Json pulled_diagnostics(Session& session, const Json& params) {
  auto findings = placed_findings(session);
  Json items = Json::array();
  for (const PlacedFinding& placed : findings[session.path_in(params)]) {
    items.push_back(diagnostic_json(session, placed));
  }
  return {{"kind", "full"}, {"items", std::move(items)}};
}

/// A failure that leaves nothing to show may stand in a file that is not open, so it also pops up.
class FailureAnnouncer {
 public:
  void operator()(Session& session) {
    std::set<std::string> messages;
    for (const CaptureFailure& failure : setup_failures(session))
      messages.insert(message_of(failure));
    for (const ActiveTarget* target : session.targets.active()) {
      if (target->views().fullest() != nullptr || !target->capture().ranks.empty()) continue;
      for (const CaptureFailure& failure : target->capture().failures) {
        messages.insert(message_of(failure));
      }
    }
    for (const std::string& message : messages) {
      if (announced_.insert(message).second) session.connection.show(MessageType::kError, message);
    }
    const bool settled = std::ranges::all_of(session.targets.active(), &ActiveTarget::idle);
    if (settled) announced_ = std::move(messages);
  }

 private:
  std::set<std::string> announced_;
};

}  // namespace

std::map<std::string, std::vector<PlacedFinding>> placed_findings(const Session& session) {
  std::map<std::string, std::vector<PlacedFinding>> by_file;
  const auto add = [&](const Finding& finding, bool stale) {
    const auto place = session.sources.place(*finding.provenance, finding.diagnostic.location);
    if (!place || (finding.carried && place->edited)) return;
    PlacedFinding placed{finding, *place, stale};
    std::vector<PlacedFinding>& findings = by_file[place->path];
    if (std::ranges::none_of(findings, [&](const auto& other) { return repeats(placed, other); })) {
      findings.push_back(std::move(placed));
    }
  };

  for (const CaptureFailure& failure : setup_failures(session)) {
    add({diagnostic_of(failure), std::make_shared<Provenance>()}, false);
  }
  for (const ActiveTarget* target : session.targets.active()) {
    std::map<const Provenance*, bool> outdated;
    for (const Finding& finding : target->findings().shown()) {
      const auto [entry, is_new] = outdated.try_emplace(finding.provenance.get());
      if (is_new) entry->second = target->is_outdated(*finding.provenance);
      add(finding, entry->second);
    }
  }
  return by_file;
}

Json diagnostic_json(const Session& session, const PlacedFinding& placed) {
  const Diagnostic& diagnostic = placed.finding.diagnostic;
  Json json = {{"range", placed.place.range},
               {"severity", severity_number(diagnostic.severity)},
               {"code", diagnostic.rule},
               {"source", "shardlens"}};
  std::string message = diagnostic.message + (placed.stale ? " (stale)" : "");
  if (!diagnostic.label.empty()) message += "\n" + diagnostic.label;
  for (const std::string& note : diagnostic.notes) message += "\nnote: " + note;
  for (const RelatedLocation& related : diagnostic.related) {
    const auto place = session.sources.place(*placed.finding.provenance, related.location);
    if (!place) continue;
    if (session.client.related_information) {
      json["relatedInformation"].push_back(
          {{"location", session.location_json(place)}, {"message", related.message}});
    } else {
      message += fmt::format("\n{}:{}: {}", std::filesystem::path(place->path).filename().string(),
                             place->range.start.line + 1, related.message);
    }
  }
  for (const std::string& help : diagnostic.help) message += "\nhelp: " + help_in_editor(help);
  if (!diagnostic.url.empty() && session.client.code_description) {
    json["codeDescription"]["href"] = diagnostic.url;
  } else if (!diagnostic.url.empty()) {
    message += "\nsee " + diagnostic.url;
  }
  json["message"] = std::move(message);
  return json;
}

void add_diagnostics(Routes& routes) {
  routes.requests.emplace("textDocument/diagnostic", pulled_diagnostics);
  routes.publishers.emplace_back(DiagnosticsPublisher());
  routes.publishers.emplace_back(FailureAnnouncer());
}

}  // namespace shardlens::lsp
