#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/features/graph/graph_document.h"
#include "server/lsp/graph_names.h"
#include "server/lsp/session.h"

namespace shardlens::lsp {

struct PrintedGraph {
  GraphDocument document;
  Provenance provenance;
};

/// The graphs that the client has asked for, each printed again, in the background, when the
/// current target has a newer trace, or another target or rank is chosen.
/// Their names are those of `GeneratedDocuments`.
class GraphDocuments {
 public:
  /// Gets the graph's name, and the graph or why there is none.
  using Waiter = std::function<void(const std::string& name, const PrintedGraph* graph,
                                    const std::string& error)>;

  /// `waiter` is called once, by a later `advance`.
  void request(Session& session, const GraphChoice& choice, Waiter waiter);
  /// Takes over a graph that an earlier server made, if `name` is one and this server has not.
  void adopt(Session& session, const std::string& name);
  /// Call it after each change.
  void advance(Session& session);

  /// A closed graph lets go of its trace and is not refreshed.
  void set_closed(const std::string& name, bool closed);
  /// Null when there is no such graph.
  [[nodiscard]] const PrintedGraph* find(const std::string& name) const;

 private:
  struct Subject {
    std::string target_key;  ///< Empty when no target is captured.
    int rank = 0;

    bool operator==(const Subject&) const = default;
  };

  struct Entry {
    explicit Entry(Loops& loops) : printing(loops) {}

    GraphChoice choice;
    std::optional<Subject> subject;
    bool closed = false;
    std::shared_ptr<const PrintedGraph> printed;
    std::string error;
    std::optional<std::uint64_t> printed_generation;
    std::optional<std::uint64_t> exported_generation;  ///< For which the export was asked for.
    std::vector<Waiter> waiters;
    LatestJob printing;
  };

  static void follow(Session& session, const std::string& name, Entry& entry);
  static void refresh(Session& session, const std::string& name, Entry& entry,
                      ActiveTarget& target);
  static void print(Session& session, const std::string& name, Entry& entry, Capture capture,
                    std::uint64_t generation);

  std::map<std::string, Entry> entries_;
};

}  // namespace shardlens::lsp
