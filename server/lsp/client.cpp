#include "server/lsp/client.h"

#include <algorithm>

#include <nlohmann/json.hpp>

namespace shardlens::lsp {

ClientCapabilities read_capabilities(const Json& capabilities) {
  const auto at = [&](const std::string& path) {
    const Json::json_pointer pointer(path);
    return capabilities.contains(pointer) ? capabilities.at(pointer) : Json();
  };
  const auto has = [&](const std::string& path) {
    return !at(path).is_null() && at(path) != false;
  };
  const auto lists = [&](const std::string& path, const Json& item) {
    const Json list = at(path);
    return std::find(list.begin(), list.end(), item) != list.end();
  };

  ClientCapabilities client{
      .markdown = lists("/textDocument/hover/contentFormat", "markdown"),
      .only_pulls_diagnostics =
          has("/textDocument/diagnostic") && !has("/textDocument/publishDiagnostics"),
      .refreshes_diagnostics = has("/workspace/diagnostics/refreshSupport"),
      .related_information = has("/textDocument/publishDiagnostics/relatedInformation"),
      .code_description = has("/textDocument/publishDiagnostics/codeDescriptionSupport"),
      .code_action_literals = has("/textDocument/codeAction/codeActionLiteralSupport"),
      .versioned_edits = has("/workspace/workspaceEdit/documentChanges"),
      .hierarchical_symbols = has("/textDocument/documentSymbol/hierarchicalDocumentSymbolSupport"),
      .progress = has("/window/workDoneProgress"),
      .show_document = has("/window/showDocument/support"),
      .watches_files = has("/workspace/didChangeWatchedFiles/dynamicRegistration"),
      .refreshes_hints = has("/workspace/inlayHint/refreshSupport"),
      .refreshes_lenses = has("/workspace/codeLens/refreshSupport"),
      .refreshes_tokens = has("/workspace/semanticTokens/refreshSupport"),
      .virtual_documents = has("/workspace/textDocumentContent"),
      .command_links = has("/experimental/commandLinks"),
      .tells_focus = has("/experimental/didFocus"),
      .extensions = has("/experimental/shardlens"),
  };
  // The list is in the client's order of preference.
  for (const Json& name : at("/general/positionEncodings")) {
    if (name == "utf-8") client.encoding = PositionEncoding::kUtf8;
    if (name == "utf-32") client.encoding = PositionEncoding::kUtf32;
    if (name == "utf-16" || client.encoding != PositionEncoding::kUtf16) break;
  }
  return client;
}

ClientSettings with_changes(ClientSettings settings, const Json& json) {
  if (const auto python = json.find("python"); python != json.end()) {
    if (!python->is_string() && !python->is_null()) {
      throw RpcError(RpcCode::kInvalidParams, "the setting `python` must be a string");
    }
    settings.python = python->is_null() ? "" : python->get<std::string>();
  }
  if (const auto hints = json.find("inlayHints"); hints != json.end()) {
    if (!hints->is_boolean() && !hints->is_null()) {
      throw RpcError(RpcCode::kInvalidParams, "the setting `inlayHints` must be true or false");
    }
    settings.inlay_hints = *hints != false;
  }
  return settings;
}

}  // namespace shardlens::lsp
