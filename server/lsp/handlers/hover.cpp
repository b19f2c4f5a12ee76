#include "server/lsp/handlers/hover.h"

#include <cctype>
#include <utility>

#include <nlohmann/json.hpp>

#include "protocol/uri.h"
#include "server/features/estimate_notes.h"
#include "server/lsp/routes.h"

namespace shardlens::lsp {
namespace {

/// A cursor that stands just after a name, and on nothing else, means the name.
Point onto_word(const LineIndex& lines, Point point) {
  const std::string_view line = lines.line(point.line);
  if (point.column == 0) return point;
  const auto before = static_cast<unsigned char>(line[point.column - 1]);
  const std::string_view rest = line.substr(point.column);
  const bool ends_word = std::isalnum(before) != 0 || before == '_';
  if (ends_word && (rest.empty() || rest.find_first_of(" \t,:=") == 0)) --point.column;
  return point;
}

HoverLink link_to_graph(const Json& params) {
  const Json argument = {{"textDocument", {{"uri", params.at("textDocument").at("uri")}}},
                         {"position", params.at("position").get<Position>()}};
  return {"open in graph",
          "command:shardlens.openGraph?" + percent_encoded(Json::array({argument}).dump())};
}

Caveat caveat_of(const Trace& trace) {
  if (trace.has_fact("restarted")) return Caveat::kProvisional;
  const bool is_early = !trace.facts.empty() && trace.facts.back().kind == "first_layer";
  return is_early ? Caveat::kOfOneLayer : Caveat::kNone;
}

Json hover(Session& session, const Json& params) {
  const std::optional<FoundHover> found = find_hover(session, params);
  if (!found) return nullptr;
  HoverStyle style{.caveat = found->caveat};
  if (session.client.command_links && found->hover.op != kNone) {
    style.links.push_back(link_to_graph(params));
  }
  const bool markdown = session.client.markdown;
  const auto render = markdown ? render_markdown : render_plain_text;
  return {{"contents",
           {{"kind", markdown ? "markdown" : "plaintext"}, {"value", render(found->hover, style)}}},
          {"range", found->place.range}};
}

}  // namespace

std::optional<FoundHover> find_hover(const Session& session, const Json& params) {
  const std::string path = session.path_in(params);
  const auto position = params.at("position").get<Position>();
  const ActiveTarget* target = session.targets.running(path);
  if (target == nullptr) return std::nullopt;
  const std::shared_ptr<const SourceText> text = session.sources.text(path);
  const Point point =
      onto_word(text->lines(), text->lines().point(position, session.client.encoding));

  const Verdict* verdict = target->fullest_verdict();
  const Variations none;
  for (const auto& view : target->views().newest_first()) {
    const RanFile* ran = view->provenance.file(path);
    const std::optional<Point> then = ran != nullptr ? text->trace_back(*ran, point) : std::nullopt;
    if (!then) continue;
    const auto line_now = [&](const Location& location) {
      const auto place = session.sources.place(view->provenance, location);
      return place ? place->range.start.line + 1 : location.range.begin.line;
    };
    std::optional<Hover> hover = hover_at(view->index, path, *then, line_now,
                                          verdict != nullptr ? verdict->variations : none);
    if (!hover) continue;
    if (verdict != nullptr && verdict->estimate &&
        verdict->provenance->generation == view->provenance.generation) {
      hover->estimate = expression_estimate(*verdict->estimate, hover->rank, {path, hover->range});
    }
    if (const auto place = session.sources.place(view->provenance, {path, hover->range})) {
      const bool is_stale = target->is_outdated(view->provenance);
      return FoundHover{std::move(*hover), *place,
                        is_stale ? Caveat::kStale : caveat_of(*view->trace)};
    }
  }
  return std::nullopt;
}

void add_hover(Routes& routes) { routes.requests.emplace("textDocument/hover", hover); }

}  // namespace shardlens::lsp
