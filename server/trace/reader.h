#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "server/trace/trace.h"

namespace shardlens {

/// A record that docs/protocol.md does not allow. The message numbers the record and names the
/// cause. It is a fault of the worker or of a stored file, never of the user's script.
class BadRecord : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The trace has more records than its reader takes.
class TraceTooLong : public BadRecord {
 public:
  using BadRecord::BadRecord;
};

/// Builds a trace from its records as they arrive. For one thread; its snapshots are for any.
class TraceReader {
 public:
  /// Room for about ten million ops, in about 2 GB.
  static constexpr std::size_t kMaxRecords = 50'000'000;

  explicit TraceReader(std::size_t max_records = kMaxRecords);

  /// Takes one record. Throws `BadRecord`, and then keeps the trace as it was before.
  void add(const nlohmann::json& record);
  /// Takes an array of records, as a `records` message holds it, up to the first bad one.
  void add_all(const nlohmann::json& records);
  /// Takes a text of one record a line, up to the first bad one. Blank lines are skipped.
  void add_lines(std::string_view text);

  /// The trace so far; ops that are still open count as failed. Taking it copies nothing: the next
  /// record, if one comes, pays for one copy of the tables.
  [[nodiscard]] std::shared_ptr<const Trace> snapshot();

  /// The name of the latest `mark` since the previous call, if one has passed.
  [[nodiscard]] std::optional<std::string> take_mark();
  [[nodiscard]] bool begun() const { return records_ > 0; }
  /// Whether the `end` record has come.
  [[nodiscard]] bool ended() const { return trace_->ending != Trace::Ending::kNotYet; }

 private:
  void dispatch(const nlohmann::json& record);
  void add_call(const nlohmann::json& record);
  void add_op(const nlohmann::json& record, bool compound);
  void leave(const nlohmann::json& record);
  void set_outputs(Id op, const nlohmann::json& outputs);

  std::shared_ptr<Trace> trace_;
  bool shared_ = false;  ///< A snapshot holds `trace_`, so it must be copied before a change.
  std::size_t max_records_;
  std::size_t records_ = 0;
  std::vector<Id> open_ops_;
  std::vector<std::size_t> inputs_needed_;  ///< By call: how many inputs it refers to.
  std::optional<std::string> mark_;
};

/// Reads a whole text of one record a line. Throws `BadRecord`.
std::shared_ptr<const Trace> read_trace(std::string_view text);

}  // namespace shardlens
