#pragma once

#include <memory>
#include <string>

#include "server/lsp/connection.h"

namespace shardlens::lsp {

/// A progress bar in the client, which ends with this object.
class WorkProgress {
 public:
  struct Options {
    std::string title;
    bool cancellable = false;
    /// Whether the server made the token up, and has to announce it first.
    bool create = true;
  };

  WorkProgress(Connection& connection, const Json& token, Options options);
  ~WorkProgress();
  WorkProgress(const WorkProgress&) = delete;
  WorkProgress& operator=(const WorkProgress&) = delete;

  /// The percentage shown never falls.
  void report(const std::string& message, int percentage);
  [[nodiscard]] bool has_token(const Json& token) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace shardlens::lsp
