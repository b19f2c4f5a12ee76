#pragma once

#include "server/lsp/routes.h"

namespace shardlens::lsp {

/// Takes in the client's capabilities, settings and folders, and returns the `InitializeResult`.
Json initialize(Session& session, const Routes& routes, const Json& params);

/// Asks a client that can watch files to do so.
void register_watchers(Session& session);

/// Takes in one of the client's workspace folders. Others than local ones are left out.
void add_workspace_folder(Session& session, const std::string& uri);

}  // namespace shardlens::lsp
