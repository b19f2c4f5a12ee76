#include "server/lsp/graph_documents.h"

#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace shardlens::lsp {
namespace {

bool has_ended(const std::shared_ptr<const Trace>& trace, int rank) {
  return trace && trace->rank == rank && trace->ending != Trace::Ending::kNotYet;
}

}  // namespace

void GraphDocuments::request(Session& session, const GraphChoice& choice, Waiter waiter) {
  Entry& entry = entries_.try_emplace(name_of_graph(choice), session.loops).first->second;
  entry.choice = choice;
  entry.closed = false;
  if (!entry.error.empty()) {
    entry.error.clear();
    entry.subject.reset();
  }
  entry.waiters.push_back(std::move(waiter));
  session.changed();
}

void GraphDocuments::adopt(Session& session, const std::string& name) {
  const std::optional<GraphChoice> choice = graph_named(name);
  if (!choice || session.generated.text(name) != nullptr) return;
  session.generated.set(name, "# waiting for the capture\n");
  entries_.try_emplace(name, session.loops).first->second.choice = *choice;
  session.changed();
}

void GraphDocuments::advance(Session& session) {
  for (auto next = entries_.begin(); next != entries_.end();) {
    auto& [name, entry] = *next;
    if (!entry.closed) follow(session, name, entry);
    if (entry.printing.idle() && (entry.printed || !entry.error.empty())) {
      for (const Waiter& waiter : std::exchange(entry.waiters, {})) {
        waiter(name, entry.printed.get(), entry.error);
      }
    }
    // One that could never be shown is not tried again unless it is asked for.
    const bool unused =
        !entry.error.empty() && entry.waiters.empty() && session.generated.text(name) == nullptr;
    next = unused ? entries_.erase(next) : std::next(next);
  }
}

void GraphDocuments::follow(Session& session, const std::string& name, Entry& entry) {
  ActiveTarget* target = session.targets.active_current();
  const Subject subject = target != nullptr
                              ? Subject{target->key(), entry.choice.rank.value_or(target->rank())}
                              : Subject{};
  const bool turned = std::exchange(entry.subject, subject) != subject;
  if (turned) {
    session.loops.background.post([replaced = std::exchange(entry.printed, nullptr)] {});
    entry.printed_generation.reset();
    entry.exported_generation.reset();
    entry.error = target == nullptr ? "no target is captured" : "";
  }
  if (target != nullptr) refresh(session, name, entry, *target);
  // The graph of another target or rank must not stand there meanwhile.
  if (turned && !entry.printed_generation && session.generated.text(name) != nullptr) {
    session.listings.set(name,
                         {{target == nullptr ? "# " + entry.error
                                             : fmt::format("# waiting for the graph of {}, rank {}",
                                                           target->target().name, subject.rank)}});
  }
}

void GraphDocuments::refresh(Session& session, const std::string& name, Entry& entry,
                             ActiveTarget& target) {
  if (entry.printed_generation == target.generation()) return;
  const int rank = entry.subject->rank;
  Capture capture = target.capture();
  if (!has_ended(capture.exported, rank)) capture.exported = nullptr;
  const bool recorded = capture.ranks.contains(rank) && has_ended(capture.ranks.at(rank), rank);
  const bool needs_export =
      entry.choice.options.source != GraphSource::kRecorded && !capture.exported;

  if (target.settled() && !recorded && rank < target.target().world_size) target.need_rank(rank);
  if (target.settled() && recorded && needs_export && target.syntax_error().empty() &&
      entry.exported_generation != target.generation()) {
    entry.exported_generation = target.generation();
    target.request_export({.rank = rank});
  }

  const TraceView* earlier = target.views().ended();
  if (target.settled() || (recorded && !needs_export)) {
    print(session, name, entry, std::move(capture), target.generation());
  } else if (!entry.printed_generation && entry.choice.options.source == GraphSource::kRecorded &&
             earlier != nullptr && earlier->trace->rank == rank) {
    capture.ranks = {{rank, earlier->trace}};
    print(session, name, entry, std::move(capture), earlier->provenance.generation);
  }
}

void GraphDocuments::print(Session& session, const std::string& name, Entry& entry, Capture capture,
                           std::uint64_t generation) {
  entry.printed_generation = generation;
  GraphOptions options = entry.choice.options;
  options.rank = entry.subject->rank;
  entry.printing.submit([&session, &entry, name, capture = std::move(capture), generation, options,
                         subject = entry.subject] {
    std::shared_ptr<PrintedGraph> printed;
    std::string error;
    try {
      printed = std::make_shared<PrintedGraph>(
          PrintedGraph{print_graph(view_graph(capture, options)), {.generation = generation}});
      printed->provenance.add(*printed->document.view.graph.trace, nullptr);
    } catch (const std::exception& failure) {
      error = capture.failures.empty() ? failure.what() : capture.failures.front().message;
    }
    std::string text = printed ? printed->document.text() : fmt::format("# {}\n", error);

    return [&session, &entry, name, printed, error, subject, text = std::move(text)]() mutable {
      session.changed();
      if (entry.subject != subject) return;
      session.loops.background.post([replaced = std::exchange(entry.printed, printed)] {});
      entry.error = error;
      const bool exists = session.generated.text(name) != nullptr;
      try {
        if (printed || exists) session.generated.set(name, std::move(text));
      } catch (const RpcError& failure) {
        entry.printed.reset();
        entry.error = failure.what();
      }
      if (exists && session.client.refreshes_tokens) {
        session.connection.request("workspace/semanticTokens/refresh", nullptr);
      }
    };
  });
}

void GraphDocuments::set_closed(const std::string& name, bool closed) {
  const auto found = entries_.find(name);
  if (found == entries_.end() || !found->second.waiters.empty()) return;
  Entry& entry = found->second;
  entry.closed = closed;
  if (closed) {
    entry.printed.reset();
    entry.subject.reset();
  }
}

const PrintedGraph* GraphDocuments::find(const std::string& name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : found->second.printed.get();
}

}  // namespace shardlens::lsp
