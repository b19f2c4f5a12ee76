// `shardlens/graph`, the command that opens a graph, and the way to the features inside one.

#include <algorithm>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "server/lsp/handlers/graph_features.h"
#include "server/lsp/routes.h"
#include "server/trace/notation.h"

namespace shardlens::lsp {
namespace {

/// `choice` with what the parameters say.
GraphChoice choice_with(const Json& params, const ActiveTarget& target, GraphChoice choice) {
  if (const auto rank = integer_in(params, "rank", 0, target.target().world_size - 1))
    choice.rank = rank;
  GraphOptions& options = choice.options;
  const std::string level = choice_in(params, "level", {"dtensor", "local"});
  const std::string part = choice_in(params, "part", {"joint", "forward", "backward"});
  const std::string pass = choice_in(params, "pass", {"none", "bucket", "prefetch"});
  const std::string source = choice_in(params, "source", {"recorded", "exported", "auto"});
  if (!level.empty())
    options.level = level == "local" ? graph::Level::kLocal : graph::Level::kDTensor;
  if (part == "joint") options.part = graph::Part::kJoint;
  if (part == "forward") options.part = graph::Part::kForward;
  if (part == "backward") options.part = graph::Part::kBackward;
  if (pass == "none" || level == "dtensor") options.pass = graph::Pass::kNone;
  if (pass == "bucket") options.pass = graph::Pass::kBucket;
  if (pass == "prefetch") options.pass = graph::Pass::kPrefetch;
  if (options.pass != graph::Pass::kNone) options.level = graph::Level::kLocal;
  if (source == "recorded") options.source = GraphSource::kRecorded;
  if (source == "exported") options.source = GraphSource::kExported;
  if (source == "auto") options.source = GraphSource::kAuto;
  return choice;
}

std::string name_in(const Session& session, const Json& params) {
  return session.generated.name_of(params.at("textDocument").at("uri"));
}

/// The place that a request is about, in the text as it was when the request came.
struct Origin {
  std::string path;
  std::shared_ptr<const SourceText> text;
  Point point;
  std::string graph;   ///< The name of the one that the user has in view,
  int graph_line = 0;  ///< and the line of its cursor.
};

Origin origin_in(Session& session, const Json& params) {
  Origin origin;
  if (const Json from = params.value("from", Json()); !from.is_null()) {
    origin.graph = name_in(session, from);
    if (from.contains("position")) {
      origin.graph_line =
          std::min(from["position"].get<Position>().line, std::numeric_limits<int>::max() - 1) + 1;
    }
  }
  if (!params.value("textDocument", Json()).is_null()) origin.path = session.path_in(params);
  const Json position = params.value("position", Json());
  if (session.targets.running(origin.path) == nullptr) return origin;
  session.targets.follow(origin.path);
  if (!position.is_null()) {
    origin.text = session.sources.text(origin.path);
    origin.point = origin.text->lines().point(position.get<Position>(), session.client.encoding);
  }
  return origin;
}

std::vector<GraphNodeLink> nodes_at(const PrintedGraph& graph, const Origin& origin, int from) {
  const RanFile* ran = origin.text ? graph.provenance.file(origin.path) : nullptr;
  if (ran == nullptr) return {};
  std::optional<Point> point = origin.text->trace_back(*ran, origin.point);
  if (!point) {
    // White space has no place in another text; the line's code does.
    const std::size_t code = origin.text->lines().line(origin.point.line).find_first_not_of(" \t");
    if (code == std::string_view::npos) return {};
    point = origin.text->trace_back(*ran, {origin.point.line, static_cast<int>(code)});
  }
  if (!point) return {};
  return nodes_of_source(graph.document, origin.path, *point, from);
}

/// One part of a partition has one phase of an expression, so to go on is to go to the other part.
void cross_partition(const GraphDocuments& graphs, const Origin& origin, graph::Part& part) {
  const PrintedGraph* shown = graphs.find(origin.graph);
  if (part == graph::Part::kJoint || shown == nullptr) return;
  const std::vector<GraphNodeLink> nodes = nodes_at(*shown, origin, origin.graph_line);
  if (node_at(nodes, origin.graph_line) == nullptr) return;
  part = part == graph::Part::kForward ? graph::Part::kBackward : graph::Part::kForward;
}

void prepare_graph(Session& session, GraphDocuments& graphs, const Json& params, Reply& reply,
                   bool show) {
  const Origin origin = origin_in(session, params);
  GraphChoice choice = graph_named(origin.graph).value_or(GraphChoice{});
  cross_partition(graphs, origin, choice.options.part);
  choice = choice_with(params, session.current_target(), choice);
  graphs.request(
      session, choice,
      [&session, origin, show, reply = std::make_shared<Reply>(std::move(reply))](
          const std::string& name, const PrintedGraph* graph, const std::string& error) {
        if (reply->answered()) return;
        if (graph == nullptr) return reply->fail(error);
        const auto range_of = [&](const GraphNodeLink& link) {
          return Json(range_in_graph(graph->document, link.range, session.client.encoding));
        };
        const int from = name == origin.graph ? origin.graph_line : 0;
        const std::vector<GraphNodeLink> links = nodes_at(*graph, origin, from);
        Json nodes = Json::array();
        for (const GraphNodeLink& link : links) {
          nodes.push_back({{"range", range_of(link)}, {"phase", spell(link.phase)}});
        }
        const GraphNodeLink* next = next_node(links, from);
        const Json selection = next != nullptr ? range_of(*next) : Json();
        if (show) session.generated.show(name, selection);
        reply->send({{"uri", session.generated.uri_of(name)},
                     {"nodes", std::move(nodes)},
                     {"selection", selection}});
      });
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
  routes.requests.emplace("workspace/textDocumentContent",
                          [graphs](Session& session, const Json& params) {
                            graphs->adopt(session, session.generated.name_of(params.at("uri")));
                            return Json();
                          });
  routes.requests.emplace("textDocument/hover", inside(graph_hover));
  routes.requests.emplace("textDocument/definition", inside(graph_definition));
  routes.requests.emplace("textDocument/semanticTokens/full", inside(graph_semantic_tokens));
  routes.requests.emplace("textDocument/foldingRange", inside(graph_folding_ranges));
  routes.requests.emplace("textDocument/documentSymbol", inside(graph_symbols));
  routes.publishers.emplace_back([graphs](Session& session) { graphs->advance(session); });
}

}  // namespace shardlens::lsp
