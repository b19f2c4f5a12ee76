// Capturing again, adding, changing and removing a target, and choosing the target and the rank.

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <stdexcept>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "server/lsp/routes.h"
#include "server/lsp/session.h"
#include "server/workspace/candidate_scripts.h"
#include "server/workspace/target_edits.h"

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

std::optional<std::vector<std::string>> args_in(const Json& argument) {
  const Json given = argument.value("args", Json());
  if (given.is_null()) return std::nullopt;
  // Lua may write an empty list as an object.
  return given.empty() ? std::vector<std::string>() : given.get<std::vector<std::string>>();
}

/// The current one for null. It is a copy, since a reload replaces them all.
KnownTarget target_named(const Session& session, const Json& name) {
  if (name.is_null()) {
    if (const KnownTarget* current = session.targets.current()) return *current;
    throw RpcError(RpcCode::kRequestFailed, "no target is configured");
  }
  const auto& known = session.targets.known();
  const auto found = std::ranges::find(known, name.get<std::string>(), &KnownTarget::name);
  if (found == known.end()) {
    throw RpcError(RpcCode::kRequestFailed,
                   fmt::format("no target is named `{}`", name.get<std::string>()));
  }
  return *found;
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
  const std::vector<std::string> args = args_in(argument).value_or(std::vector<std::string>());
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

void edit_target(Session& session, const Json& argument, Reply& reply) {
  const KnownTarget known = target_named(session, argument.value("target", Json()));
  const Target& target = known.configured.target;
  change_target(known.configuration_file, target.name,
                integer_in(argument, "worldSize", 1, kMaxWorldSize).value_or(target.world_size),
                args_in(argument).value_or(target.args));
  session.file_changed(known.configuration_file);
  reply.send(nullptr);
}

void delete_target(Session& session, const Json& argument, Reply& reply) {
  const KnownTarget known = target_named(session, argument.value("target", Json()));
  remove_target(known.configuration_file, known.configured.target.name);
  session.file_changed(known.configuration_file);
  reply.send(nullptr);
}

void select_target(Session& session, const Json& argument, Reply& reply) {
  const auto select = [&session](const std::string& name) {
    session.targets.select(target_named(session, name).id);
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

int rank_at(const ActiveTarget& target, const Json& positions) {
  std::map<std::string, int> coordinate;
  for (const auto& [axis, position] : positions.get<std::map<std::string, Json>>()) {
    coordinate[axis] = integer_in(positions, axis, 0, kMaxWorldSize).value_or(0);
  }
  if (target.ranks().stages.empty()) {
    throw RpcError(RpcCode::kRequestFailed, "the mesh is not known until the script has run");
  }
  try {
    const int rank = target.ranks().rank_at(coordinate, target.rank());
    if (rank < target.target().world_size) return rank;
    throw std::invalid_argument("no rank stands there");
  } catch (const std::invalid_argument& error) {
    throw RpcError(RpcCode::kRequestFailed, error.what());
  }
}

void select_rank(Session& session, const Json& argument, Reply& reply) {
  const ActiveTarget& target = session.current_target();
  const int last = target.target().world_size - 1;
  std::optional<int> chosen = integer_in(argument, "rank", 0, last);
  if (const Json positions = argument.value("coordinate", Json()); !chosen && !positions.empty()) {
    chosen = rank_at(target, positions);
  }
  if (chosen) {
    session.targets.select_rank(*chosen);
    return reply.send(nullptr);
  }
  std::set<int> ranks = {0, last};
  for (const auto& [rank, trace] : target.capture().ranks) ranks.insert(rank);
  std::vector<std::string> choices;
  for (const int rank : ranks) {
    const std::string place = target.ranks().describe(rank);
    choices.push_back(place.empty() ? std::to_string(rank) : fmt::format("{} ({})", rank, place));
  }
  ask_then(session, "Which rank should shardlens show?", choices, reply,
           [&session, key = target.key()](const std::string& answer) {
             const ActiveTarget& still = session.current_target();
             const int rank = std::stoi(answer);
             if (still.key() == key && rank < still.target().world_size)
               session.targets.select_rank(rank);
           });
}

}  // namespace

void add_target_commands(Routes& routes) {
  routes.commands.insert({{"shardlens.capture", capture},
                          {"shardlens.addTarget", add_target},
                          {"shardlens.editTarget", edit_target},
                          {"shardlens.removeTarget", delete_target},
                          {"shardlens.selectTarget", select_target},
                          {"shardlens.selectRank", select_rank}});
}

}  // namespace shardlens::lsp
