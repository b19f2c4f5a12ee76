// What the script printed, as a document.

#include <nlohmann/json.hpp>

#include "server/lsp/routes.h"
#include "server/lsp/session.h"

namespace shardlens::lsp {
namespace {

std::string name_of_output(const ActiveTarget& target) {
  return GeneratedDocuments::name_for(target.key(), target.target().name + ".log");
}

void open_output(Session& session, const Json& /*argument*/, Reply& reply) {
  const ActiveTarget& target = session.current_target();
  const std::string name = name_of_output(target);
  session.generated.set(name, target.capture().output);
  session.generated.show(name, nullptr);
  reply.send({{"uri", session.generated.uri_of(name)}});
}

void refresh_outputs(Session& session) {
  for (const ActiveTarget* target : session.targets.active()) {
    const std::string name = name_of_output(*target);
    if (session.generated.text(name) != nullptr)
      session.generated.set(name, target->capture().output);
  }
}

Json content(Session& session, const Json& params) {
  const std::string* text = session.generated.text(session.generated.name_of(params.at("uri")));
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
