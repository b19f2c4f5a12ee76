#pragma once

#include <memory>
#include <vector>

#include "server/analysis/settings.h"
#include "server/trace/capture.h"

namespace shardlens {

class Sources;
class Suppressions;
struct Failure;
struct Memory;
struct Variance;

/// What rules judge: a capture, and what is derived from it once for all of them. It lives for
/// one call of `analyze`, on one thread.
class Evidence {
 public:
  Evidence(const Capture& capture, const Settings& settings);
  Evidence(const Evidence&) = delete;
  Evidence& operator=(const Evidence&) = delete;
  ~Evidence();

  [[nodiscard]] const Capture& capture() const { return capture_; }
  [[nodiscard]] const Settings& settings() const { return settings_; }
  /// The recorded ranks, in order. Some may still be running.
  [[nodiscard]] const std::vector<const Trace*>& ranks() const { return ranks_; }
  /// The user's files as they ran.
  [[nodiscard]] const Sources& sources() const;
  /// Those that hid a finding of an earlier rule are marked as used.
  [[nodiscard]] Suppressions& suppressions() const;
  [[nodiscard]] const Variance& variance() const;
  /// The exceptions that ended ranks, one for all ranks that failed alike.
  [[nodiscard]] const std::vector<Failure>& failures() const;
  /// Whether every rank that will be recorded has been.
  [[nodiscard]] bool all_ranks_ended() const;
  /// As `Analysis::complete`.
  [[nodiscard]] bool complete() const;
  /// Of one of `ranks()`.
  [[nodiscard]] const Memory& memory(const Trace& trace) const;

 private:
  struct Derived;

  const Capture& capture_;
  const Settings& settings_;
  std::vector<const Trace*> ranks_;
  std::unique_ptr<Derived> derived_;
};

}  // namespace shardlens
