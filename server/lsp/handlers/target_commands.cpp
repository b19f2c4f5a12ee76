// Capturing again, adding a target, and choosing the target and the rank.

#include <algorithm>
#include <memory>
#include <set>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "server/lsp/routes.h"
#include "server/lsp/session.h"
#include "server/workspace/new_target.h"

namespace shardlens::lsp {
namespace {

namespace fs = std::filesystem;

/// Asks the user, and answers the request once `action` has been carried out or declined.
void ask_then(Session& session, const std::string& question,
              const std::vector<std::string>& choices, Reply& reply,
              std::function<void(const std::string&)> action) {
  session.connection.ask(question, choices,
                         [reply = std::make_shared<Reply>(std::move(reply)),
                          action = std::move(action)](const std::string& answer) {
                           if (reply->answered()) return;
                           if (const auto error = attempt([&] {
                                 if (!answer.empty()) action(answer);
                               })) {
                             reply->fail(*error);
                           }
                           reply->send(nullptr);
                         });
}

std::vector<std::string> as_choices(const std::set<int>& numbers) {
  std::vector<std::string> choices;
  for (const int number : numbers) choices.push_back(std::to_string(number));
  return choices;
}

void capture(Session& session, const Json& /*argument*/, Reply& reply) {
  const ActiveTarget* before = session.targets.active_current();
  const std::string key = before != nullptr ? before->key() : "";
  session.projects.forget_refusals();
  session.reload();
  // One that was not running has just been started, or waits for trust.
  const KnownTarget* known = session.targets.current();
  if (known == nullptr || known->trusted) {
    ActiveTarget& target = session.current_target();
    if (target.key() == key) target.recapture();
  }
  reply.send(nullptr);
}

void save_target(Session& session, const fs::path& script, int world_size,
                 const std::vector<std::string>& args) {
  Configuration configuration = load_configuration(script.parent_path());
  const std::string folder = session.projects.folder_of(script);
  if (configuration.file.empty() && !folder.empty()) configuration = load_configuration(folder);
  configuration = append_target(configuration, script, world_size, args);

  if (folder.empty()) session.projects.add_loose_folder(configuration.root);
  session.projects.forget_refusals();
  session.projects.reload();
  session.targets.select(target_id(configuration, configuration.targets.back().target));
}

void add_target(Session& session, const Json& argument, Reply& reply) {
  const std::string script = session.sources.path_of(argument.at("uri")).value_or("");
  std::error_code error;
  if (!fs::is_regular_file(script, error)) {
    throw RpcError(RpcCode::kRequestFailed, "save the script as a file before capturing it");
  }
  const Json given = argument.value("args", Json());
  const auto args =
      given.empty() ? std::vector<std::string>() : given.get<std::vector<std::string>>();
  if (const std::optional<int> world_size = integer_in(argument, "worldSize", 1, kMaxWorldSize)) {
    save_target(session, script, *world_size, args);
    return reply.send(nullptr);
  }

  std::set<int> sizes = {2, 4, 8, 16, 64};
  if (const auto guess = as_candidate_script(script, session.sources.text(script)->code())) {
    sizes.insert(guess->world_size);
  }
  ask_then(session,
           fmt::format("On how many ranks does {} run?", fs::path(script).filename().string()),
           as_choices(sizes), reply, [&session, script, args](const std::string& answer) {
             save_target(session, script, std::stoi(answer), args);
           });
}

void select_target(Session& session, const Json& argument, Reply& reply) {
  const auto select = [&session](const std::string& name) {
    const auto& known = session.targets.known();
    const auto found = std::ranges::find(known, name, &KnownTarget::name);
    if (found == known.end()) {
      throw RpcError(RpcCode::kRequestFailed, fmt::format("no target is named `{}`", name));
    }
    session.targets.select(found->id);
  };
  if (const Json name = argument.value("target", Json()); !name.is_null()) {
    select(name);
    return reply.send(nullptr);
  }
  std::vector<std::string> names;
  for (const KnownTarget& known : session.targets.known()) names.push_back(known.name);
  if (names.empty()) throw RpcError(RpcCode::kRequestFailed, "no target is configured");
  ask_then(session, "Which target should shardlens show?", names, reply, select);
}

void select_rank(Session& session, const Json& argument, Reply& reply) {
  ActiveTarget& target = session.current_target();
  const int last = target.target().world_size - 1;
  if (const std::optional<int> rank = integer_in(argument, "rank", 0, last)) {
    target.select_rank(*rank);
    return reply.send(nullptr);
  }
  std::set<int> ranks = {0, last};
  for (const auto& [rank, trace] : target.capture().ranks) ranks.insert(rank);
  ask_then(session, "Which rank should shardlens show?", as_choices(ranks), reply,
           [&session, key = target.key()](const std::string& answer) {
             ActiveTarget* still = session.targets.with_key(key);
             const int rank = std::stoi(answer);
             if (still != nullptr && rank < still->target().world_size) still->select_rank(rank);
           });
}

}  // namespace

void add_target_commands(Routes& routes) {
  routes.commands.insert({{"shardlens.capture", capture},
                          {"shardlens.addTarget", add_target},
                          {"shardlens.selectTarget", select_target},
                          {"shardlens.selectRank", select_rank}});
}

}  // namespace shardlens::lsp
