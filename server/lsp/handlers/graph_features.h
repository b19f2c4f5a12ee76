#pragma once

#include "server/lsp/graph_documents.h"

/// The standard features, inside a graph's document.
namespace shardlens::lsp {

/// The entries of `ServerCapabilities` for these.
Json graph_capabilities();

PositionRange range_in_graph(const GraphDocument& document, const TextRange& range,
                             PositionEncoding encoding);

/// Each answers the request of its name.
Json graph_hover(const Session& session, const PrintedGraph& graph, const Json& params);
Json graph_definition(const Session& session, const PrintedGraph& graph, const Json& params);
Json graph_semantic_tokens(const Session& session, const PrintedGraph& graph, const Json& params);
Json graph_folding_ranges(const Session& session, const PrintedGraph& graph, const Json& params);
Json graph_symbols(const Session& session, const PrintedGraph& graph, const Json& params);

}  // namespace shardlens::lsp
