#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/lsp/connection.h"

namespace shardlens::lsp {

class Session;

/// Which handler gets which message. All run on the main loop, and may throw RpcError or the JSON
/// library's errors, which mean invalid parameters.
struct Routes {
  using Request = std::function<Json(Session&, const Json& params)>;
  /// Answers later, if it moves the reply away.
  using SlowRequest = std::function<void(Session&, const Json& params, Reply& reply)>;
  using Notification = std::function<void(Session&, const Json& params)>;

  /// Of several for one method, the first whose result is not null answers.
  std::multimap<std::string, Request, std::less<>> requests;
  std::map<std::string, SlowRequest, std::less<>> slow_requests;
  /// Their parameters are the command's argument, with the request's `workDoneToken` added.
  std::map<std::string, SlowRequest, std::less<>> commands;
  /// All for one method are called.
  std::multimap<std::string, Notification, std::less<>> notifications;
  /// Called in order after `Session::changed`, to bring the client up to date.
  std::vector<std::function<void(Session&)>> publishers;
};

/// Runs a handler, and returns what went wrong in it.
std::optional<RpcError> attempt(const std::function<void()>& handler);

/// These read an optional parameter, and throw RpcError for a value that is not allowed.
std::optional<int> integer_in(const Json& params, const std::string& key, int least, int most);
std::string choice_in(const Json& params, const std::string& key,
                      std::initializer_list<std::string_view> choices);

/// Each is defined in the file of its name under handlers/.
void add_synchronization(Routes& routes);
void add_hover(Routes& routes);
void add_inlay_hints(Routes& routes);
void add_diagnostics(Routes& routes);
void add_code_actions(Routes& routes);
void add_code_lenses(Routes& routes);
void add_overview(Routes& routes);
void add_graph(Routes& routes);
void add_evidence(Routes& routes);
void add_estimate(Routes& routes);
void add_comparison(Routes& routes);
void add_output(Routes& routes);
void add_target_commands(Routes& routes);
void add_validation(Routes& routes);
void add_status(Routes& routes);

}  // namespace shardlens::lsp
