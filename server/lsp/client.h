#pragma once

#include <string>

#include "protocol/json_rpc.h"
#include "protocol/line_index.h"

namespace shardlens::lsp {

/// What the client said that it can do. The defaults are those of a client that says nothing.
struct ClientCapabilities {
  PositionEncoding encoding = PositionEncoding::kUtf16;
  bool markdown = false;
  /// It pulls diagnostics and takes no pushed ones. One that did both would show each twice.
  bool only_pulls_diagnostics = false;
  bool refreshes_diagnostics = false;
  bool related_information = false;
  bool code_description = false;
  bool code_action_literals = false;
  bool versioned_edits = false;
  bool hierarchical_symbols = false;
  bool progress = false;
  bool show_document = false;
  bool watches_files = false;
  bool refreshes_hints = false;
  bool refreshes_lenses = false;
  bool refreshes_tokens = false;
  bool virtual_documents = false;
  bool command_links = false;
  bool tells_focus = false;  ///< It sends `shardlens/didFocus`.
  bool extensions = false;   ///< It was written for shardlens.
};

/// docs/lsp.md describes them.
struct ClientSettings {
  bool trusted = false;
  std::string python;
  bool inlay_hints = true;
};

ClientCapabilities read_capabilities(const Json& capabilities);

/// `settings` with the keys that `json` holds, but for `trusted`. Throws RpcError for a wrong type.
ClientSettings with_changes(ClientSettings settings, const Json& json);

}  // namespace shardlens::lsp
