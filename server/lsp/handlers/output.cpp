// The text of generated documents, and the one with what the script printed.

#include <nlohmann/json.hpp>

#include "server/lsp/routes.h"
#include "server/lsp/session.h"

namespace shardlens::lsp {
namespace {

std::string name_of_output(const ActiveTarget& target) {
  return GeneratedDocuments::name_for("output", target.target().name + ".log");
}

void open_output(Session& session, const Json& /*argument*/, Reply& reply) {
  const ActiveTarget& target = session.current_target();
  const std::string name = name_of_output(target);
  session.generated.set(name, target.capture().output);
  session.generated.show(name, nullptr);
  reply.send({{"uri", session.generated.uri_of(name)}});
}

/// Of targets with one name, the current one.
const ActiveTarget* owner_of_output(const Session& session, const std::string& name) {
  for (const ActiveTarget* target : session.targets.active()) {
    if (name_of_output(*target) == name) return target;
  }
  return nullptr;
}

void refresh_outputs(Session& session) {
  for (const ActiveTarget* target : session.targets.active()) {
    const std::string name = name_of_output(*target);
    if (session.generated.text(name) != nullptr && owner_of_output(session, name) == target)
      session.generated.set(name, target->capture().output);
  }
}

/// The handlers before it have made the documents of an earlier server again.
Json content(Session& session, const Json& params) {
  const std::string name = session.generated.name_of(params.at("uri"));
  if (session.generated.text(name) == nullptr && owner_of_output(session, name) != nullptr) {
    session.generated.set(name, owner_of_output(session, name)->capture().output);
  }
  const std::string* text = session.generated.text(name);
  if (text == nullptr) {
    throw RpcError(
        RpcCode::kRequestFailed,
        "this document is from an earlier run of shardlens: open it again by its command");
  }
  return {{"text", *text}};
}

}  // namespace

void add_output(Routes& routes) {
  routes.commands.emplace("shardlens.openOutput", open_output);
  routes.requests.emplace("workspace/textDocumentContent", content);
  routes.publishers.emplace_back(refresh_outputs);
}

}  // namespace shardlens::lsp
