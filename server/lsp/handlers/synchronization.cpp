// Follows the client's documents, folders and settings.

#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "server/lsp/initialize.h"
#include "server/lsp/session.h"

namespace shardlens::lsp {
namespace {

void set_document(Session& session, const std::string& path, const OpenDocument& document) {
  const OpenDocument* before = session.sources.document(path);
  if (!document.text->too_long()) {
    session.captures->set_buffer(path, std::string(document.text->code()), document.version);
  } else if (before == nullptr || !before->text->too_long()) {
    session.captures->close_buffer(path);
    session.connection.show(MessageType::kWarning,
                            fmt::format("shardlens: {} is over the limit of {} MiB, so its unsaved "
                                        "changes are not followed",
                                        path, kMaxSourceBytes >> 20U));
  }
  session.sources.set_document(path, document);
  session.changed();
}

std::int64_t version_in(const Json& document) {
  const auto version = document.find("version");
  return version != document.end() && version->is_number() ? version->get<std::int64_t>() : 0;
}

void did_open(Session& session, const Json& params) {
  const Json& document = params.at("textDocument");
  const std::string path = session.path_in(params);
  const bool is_python = path.ends_with(".py") || document.value("languageId", "") == "python";
  if (path.empty() || !is_python) return;
  set_document(session, path,
               {document.at("uri"), version_in(document),
                std::make_shared<SourceText>(document.at("text").get<std::string>())});
  session.reload();
  if (!session.client.tells_focus) session.targets.follow(path);
}

void did_focus(Session& session, const Json& params) {
  if (const std::string path = session.path_in(params); !path.empty()) session.targets.focus(path);
}

void did_change(Session& session, const Json& params) {
  const std::string path = session.path_in(params);
  const OpenDocument* open = session.sources.document(path);
  if (open == nullptr) return;
  OpenDocument document = *open;
  for (const Json& change : params.at("contentChanges")) {
    std::string text = change.at("text");
    if (const Json range = change.value("range", Json()); !range.is_null()) {
      text = document.text->edited(range.get<PositionRange>(), text, session.client.encoding);
    }
    document.text = std::make_shared<SourceText>(std::move(text));
  }
  document.version = version_in(params.at("textDocument"));
  set_document(session, path, document);
  if (!session.client.tells_focus || path == session.targets.focused())
    session.targets.follow(path);
}

void did_close(Session& session, const Json& params) {
  const std::string path = session.path_in(params);
  if (session.sources.document(path) == nullptr) return;
  session.sources.close_document(path);
  session.reload();
  session.captures->close_buffer(path);
}

void changed_on_disk(Session& session, const std::string& uri) {
  if (const std::optional<std::string> path = session.sources.path_of(uri)) {
    session.disk.note(*path);
    session.file_changed(*path);
  }
}

void did_save(Session& session, const Json& params) {
  changed_on_disk(session, params.at("textDocument").at("uri"));
}

void did_change_watched_files(Session& session, const Json& params) {
  for (const Json& change : params.at("changes")) changed_on_disk(session, change.at("uri"));
}

void did_change_workspace_folders(Session& session, const Json& params) {
  const Json& event = params.at("event");
  for (const Json& folder : event.at("removed")) {
    if (const auto path = session.sources.path_of(folder.at("uri"))) {
      session.projects.remove_folder(*path);
    }
  }
  for (const Json& folder : event.at("added")) add_workspace_folder(session, folder.at("uri"));
  session.reload();
}

void did_change_configuration(Session& session, const Json& params) {
  const Json& settings = params.at("settings");
  if (!settings.contains("shardlens")) return;
  session.settings = with_changes(session.settings, settings["shardlens"]);
  session.reload();
}

}  // namespace

void add_synchronization(Routes& routes) {
  routes.notifications.insert({
      {"textDocument/didOpen", did_open},
      {"shardlens/didFocus", did_focus},
      {"textDocument/didChange", did_change},
      {"textDocument/didSave", did_save},
      {"textDocument/didClose", did_close},
      {"workspace/didChangeWatchedFiles", did_change_watched_files},
      {"workspace/didChangeWorkspaceFolders", did_change_workspace_folders},
      {"workspace/didChangeConfiguration", did_change_configuration},
  });
  routes.publishers.emplace_back([](Session& session) { session.targets.settle_focus(); });
}

}  // namespace shardlens::lsp
