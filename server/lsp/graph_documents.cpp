#include "server/lsp/graph_documents.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace shardlens::lsp {
namespace {

/// "tiny.rank0.joint.local.shardlens": it is the title of the editor's tab.
std::string title_of(const Target& target, const GraphOptions& options) {
  constexpr std::array kParts = {".joint", ".forward", ".backward"};
  constexpr std::array kLevels = {"", ".local"};
  constexpr std::array kPasses = {"", ".bucket", ".prefetch"};
  constexpr std::array kSources = {".auto", ".exported", ""};
  const auto word = [](const auto& words, auto value) {
    return words.at(static_cast<std::size_t>(value));
  };
  return fmt::format("{}.rank{}{}{}{}{}.shardlens", target.name, options.rank,
                     word(kParts, options.part), word(kLevels, options.level),
                     word(kPasses, options.pass), word(kSources, options.source));
}

bool has_ended(const std::shared_ptr<const Trace>& trace, int rank) {
  return trace && trace->rank == rank && trace->ending != Trace::Ending::kNotYet;
}

}  // namespace

void GraphDocuments::request(Session& session, const ActiveTarget& target,
                             const GraphOptions& options, Waiter waiter) {
  const std::string name =
      GeneratedDocuments::name_for(target.key(), title_of(target.target(), options));
  Entry& entry = entries_.try_emplace(name, session.loops).first->second;
  entry.target_key = target.key();
  entry.options = options;
  entry.closed = false;
  if (!entry.error.empty()) {
    entry.error.clear();
    entry.printed_generation.reset();
  }
  entry.waiters.push_back(std::move(waiter));
  session.changed();
}

void GraphDocuments::advance(Session& session) {
  for (auto next = entries_.begin(); next != entries_.end();) {
    auto& [name, entry] = *next;
    ActiveTarget* target = session.targets.with_key(entry.target_key);
    if (target == nullptr) {
      entry.printed.reset();
      entry.error = "the target is no longer captured";
    } else if (!entry.closed) {
      refresh(session, name, entry, *target);
    }
    if (target == nullptr || (entry.printing.idle() && (entry.printed || !entry.error.empty()))) {
      for (const Waiter& waiter : std::exchange(entry.waiters, {})) {
        waiter(name, entry.printed.get(), entry.error);
      }
    }
    // One that could never be shown is not tried again unless it is asked for.
    const bool unused =
        !entry.error.empty() && entry.waiters.empty() && session.generated.text(name) == nullptr;
    next = target == nullptr || unused ? entries_.erase(next) : std::next(next);
  }
}

void GraphDocuments::refresh(Session& session, const std::string& name, Entry& entry,
                             ActiveTarget& target) {
  if (entry.printed_generation == target.generation()) return;
  const int rank = entry.options.rank;
  Capture capture = target.capture();
  if (!has_ended(capture.exported, rank)) capture.exported = nullptr;
  const bool recorded = capture.ranks.contains(rank) && has_ended(capture.ranks.at(rank), rank);
  const bool needs_export = entry.options.source != GraphSource::kRecorded && !capture.exported;

  if (target.settled() && !recorded && rank < target.target().world_size) target.need_rank(rank);
  if (target.settled() && recorded && needs_export && target.syntax_error().empty() &&
      entry.exported_generation != target.generation()) {
    entry.exported_generation = target.generation();
    target.request_export({.rank = rank});
  }

  const TraceView* earlier = target.views().ended();
  if (target.settled() || (recorded && !needs_export)) {
    print(session, name, entry, std::move(capture), target.generation());
  } else if (!entry.printed_generation && entry.options.source == GraphSource::kRecorded &&
             earlier != nullptr && earlier->trace->rank == rank) {
    capture.ranks = {{rank, earlier->trace}};
    print(session, name, entry, std::move(capture), earlier->provenance.generation);
  }
}

void GraphDocuments::print(Session& session, const std::string& name, Entry& entry, Capture capture,
                           std::uint64_t generation) {
  entry.printed_generation = generation;
  entry.printing.submit(
      [&session, &entry, name, capture = std::move(capture), generation, options = entry.options] {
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

        return [&session, &entry, name, printed, error, text = std::move(text)]() mutable {
          session.changed();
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
    entry.printed_generation.reset();
  }
}

const PrintedGraph* GraphDocuments::find(const std::string& name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : found->second.printed.get();
}

}  // namespace shardlens::lsp
