// `shardlens/graph`, the command that opens a graph, and the way to the features inside one.

#include <memory>
#include <utility>

#include <nlohmann/json.hpp>

#include "server/lsp/handlers/graph_features.h"
#include "server/lsp/routes.h"
#include "server/trace/notation.h"

namespace shardlens::lsp {
namespace {

GraphOptions options_in(const Json& params, const ActiveTarget& target) {
  GraphOptions options{
      .source = GraphSource::kRecorded,
      .rank =
          integer_in(params, "rank", 0, target.target().world_size - 1).value_or(target.rank())};
  const std::string level = choice_in(params, "level", {"dtensor", "local"});
  const std::string part = choice_in(params, "part", {"joint", "forward", "backward"});
  const std::string pass = choice_in(params, "pass", {"bucket", "prefetch"});
  const std::string source = choice_in(params, "source", {"recorded", "exported", "auto"});
  if (level == "local" || !pass.empty()) options.level = graph::Level::kLocal;
  if (part == "forward") options.part = graph::Part::kForward;
  if (part == "backward") options.part = graph::Part::kBackward;
  if (pass == "bucket") options.pass = graph::Pass::kBucket;
  if (pass == "prefetch") options.pass = graph::Pass::kPrefetch;
  if (source == "exported") options.source = GraphSource::kExported;
  if (source == "auto") options.source = GraphSource::kAuto;
  return options;
}

/// The place that a request is about, in the text as it was when the request came.
struct Origin {
  std::string path;
  std::shared_ptr<const SourceText> text;
  Point point;
};

Json nodes_at(const Session& session, const PrintedGraph& graph, const Origin& origin) {
  Json nodes = Json::array();
  const RanFile* ran = origin.text ? graph.provenance.file(origin.path) : nullptr;
  if (ran == nullptr) return nodes;
  std::optional<Point> point = origin.text->trace_back(*ran, origin.point);
  if (!point) {
    // White space has no place in another text; the line's code does.
    const std::size_t code = origin.text->lines().line(origin.point.line).find_first_not_of(" \t");
    if (code == std::string_view::npos) return nodes;
    point = origin.text->trace_back(*ran, {origin.point.line, static_cast<int>(code)});
  }
  if (!point) return nodes;
  for (const GraphNodeLink& link : nodes_of_source(graph.document, origin.path, *point)) {
    nodes.push_back({{"range", range_in_graph(graph.document, link.range, session.client.encoding)},
                     {"phase", spell(link.phase)}});
  }
  return nodes;
}

void prepare_graph(Session& session, GraphDocuments& graphs, const Json& params, Reply& reply,
                   bool show) {
  Origin origin;
  if (!params.value("textDocument", Json()).is_null()) origin.path = session.path_in(params);
  const ActiveTarget* target = session.targets.running(origin.path);
  if (target == nullptr) {
    target = &session.current_target();
  } else if (const Json position = params.value("position", Json()); !position.is_null()) {
    origin.text = session.sources.text(origin.path);
    origin.point = origin.text->lines().point(position.get<Position>(), session.client.encoding);
  }

  const GraphOptions options = options_in(params, *target);
  graphs.request(
      session, *target, options,
      [&session, origin, show, reply = std::make_shared<Reply>(std::move(reply))](
          const std::string& name, const PrintedGraph* graph, const std::string& error) {
        if (reply->answered()) return;
        if (graph == nullptr) return reply->fail(error);
        Json nodes = nodes_at(session, *graph, origin);
        if (show) session.generated.show(name, nodes.empty() ? Json() : nodes[0]["range"]);
        reply->send({{"uri", session.generated.uri_of(name)}, {"nodes", std::move(nodes)}});
      });
}

std::string name_in(const Session& session, const Json& params) {
  return session.generated.name_of(params.at("textDocument").at("uri"));
}

}  // namespace

void add_graph(Routes& routes) {
  const auto graphs = std::make_shared<GraphDocuments>();
  const auto prepare = [graphs](bool show) {
    return [graphs, show](Session& session, const Json& params, Reply& reply) {
      prepare_graph(session, *graphs, params, reply, show);
    };
  };
  const auto mark = [graphs](bool closed) {
    return [graphs, closed](Session& session, const Json& params) {
      graphs->set_closed(name_in(session, params), closed);
      session.changed();
    };
  };
  const auto inside = [graphs](decltype(&graph_hover) feature) {
    return [graphs, feature](Session& session, const Json& params) {
      const PrintedGraph* graph = graphs->find(name_in(session, params));
      return graph != nullptr ? feature(session, *graph, params) : Json();
    };
  };

  routes.slow_requests.emplace("shardlens/graph", prepare(/*show=*/false));
  routes.commands.emplace("shardlens.openGraph", prepare(/*show=*/true));
  routes.notifications.emplace("textDocument/didOpen", mark(/*closed=*/false));
  routes.notifications.emplace("textDocument/didClose", mark(/*closed=*/true));
  routes.requests.emplace("textDocument/hover", inside(graph_hover));
  routes.requests.emplace("textDocument/definition", inside(graph_definition));
  routes.requests.emplace("textDocument/semanticTokens/full", inside(graph_semantic_tokens));
  routes.requests.emplace("textDocument/foldingRange", inside(graph_folding_ranges));
  routes.requests.emplace("textDocument/documentSymbol", inside(graph_symbols));
  routes.publishers.emplace_back([graphs](Session& session) { graphs->advance(session); });
}

}  // namespace shardlens::lsp
