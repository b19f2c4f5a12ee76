#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "protocol/line_index.h"
#include "server/lsp/capture_service.h"
#include "tests/support/trace_builder.h"

namespace shardlens::testing {

/// The trace of a toy script, in which each line does one thing:
///
///     x = shard(8)    `x` holds a DTensor of 8 elements
///     y = gather(8)   likewise, after an implicit all-gather
///     print(x)        breaks the graph
///     boom()          raises
///
/// A line that ends with "(" is a syntax error. With `dynamo`, it is the trace of that stage.
inline std::shared_ptr<const Trace> toy_trace(const std::string& path, const std::string& text,
                                              int rank = 0, bool dynamo = false) {
  TraceBuilder run(rank, 2);
  run.file(path, text);
  const Id mesh = run.mesh({{"tp", 2}});
  const LineIndex lines(text);
  const auto range = [&](int line, std::size_t begin, std::size_t end) {
    run.trace.ranges.push_back(
        {0, {{line, static_cast<int>(begin)}, {line, static_cast<int>(end)}}});
    return static_cast<Id>(run.trace.ranges.size() - 1);
  };
  const auto go_to = [&](int line, std::size_t begin) {
    run.trace.frames.push_back({range(line, begin, lines.line(line).size()), "<module>"});
    run.context.frame = static_cast<Id>(run.trace.frames.size() - 1);
  };
  const auto raise = [&](int line, const std::string& type) {
    go_to(line, 0);
    run.fact("exception", {{"type", type}, {"message", std::string("it went wrong")}});
    run.trace.ending = Trace::Ending::kRaised;
    return run.build();
  };

  for (int line = 1; line <= lines.line_count(); ++line) {
    if (lines.line(line).ends_with('(')) return raise(line, "SyntaxError");
  }
  for (int number = 1; number <= lines.line_count(); ++number) {
    const std::string line(lines.line(number));
    if (line == "boom()") return raise(number, "ValueError");
    if (dynamo && line.starts_with("print(")) {
      go_to(number, 0);
      run.fact("graph_break", {{"title", std::string("a call of print")},
                               {"url", std::string("https://example.org/break")},
                               {"compiled", true}});
    }
    const std::size_t equals = line.find(" = ");
    if (dynamo || equals == std::string::npos || line.starts_with('#')) continue;
    go_to(number, equals + 3);
    const std::string type = fmt::format("f32[{}]", std::stoi(line.substr(line.find('(') + 1)));
    const Id input = run.dtensor(type, mesh, "S(0)");
    const bool gathers = line.find("gather") != std::string::npos;
    run.enter("aten.relu.default", {input});
    const Id operand = gathers ? run.redistribute(input, "R") : input;
    const Id value = run.dtensor(type, mesh, gathers ? "R" : "S(0)");
    run.add_op({.name = "aten.relu.default"}, {run.local(operand)}, {run.local(value)});
    run.leave({value});
    run.role(value, Role::Kind::kOutput);
    const std::size_t semicolon = line.rfind("; ", equals);
    const std::size_t name = semicolon == std::string::npos ? 0 : semicolon + 2;
    run.trace.sightings.push_back({.range = range(number, name, equals),
                                   .context = run.trace.ops.back().context,
                                   .id = value,
                                   .before = run.now()});
  }
  return run.build();
}

/// A workspace that runs nothing: it notes what it is asked, and the test says what comes back.
class ScriptedCaptures : public lsp::CaptureService {
 public:
  explicit ScriptedCaptures(Scheduler::Callbacks callbacks) : callbacks(std::move(callbacks)) {}

  void set_target(const std::string& key, const CaptureRequest& request) override {
    targets[key] = request;
  }
  void remove_target(const std::string& key) override { targets.erase(key); }
  void set_buffer(const std::string& path, std::string text, std::int64_t /*version*/) override {
    buffers[path] = std::move(text);
  }
  void close_buffer(const std::string& path) override { buffers.erase(path); }
  void file_changed(const std::string& path) override { calls.push_back("changed " + path); }
  void recapture(const std::string& /*key*/) override { calls.emplace_back("recapture"); }
  void request_rank(const std::string& /*key*/, int rank) override {
    calls.push_back(fmt::format("rank {}", rank));
  }
  void request_export(const std::string& /*key*/, const ExportStage& stage) override {
    calls.push_back(fmt::format("export {}", stage.rank));
  }
  void request_validation(const std::string& /*key*/, const ValidateStage& stage) override {
    calls.push_back("validate " + std::get<std::string>(stage.options.at("backend")));
  }
  void cancel(const std::string& /*key*/) override { calls.emplace_back("cancel"); }

  /// Starts a new capture of the newest target, on its script's buffer as it is now.
  void start() {
    const auto& [key, request] = *targets.rbegin();
    update = {.key = key,
              .capture = {.target = request.target.name,
                          .script = request.target.script,
                          .world_size = 2},
              .generation = update.generation + 1};
    text_ = buffers[update.capture.script];
    callbacks.on_busy(key, true);
  }
  void record(int rank = 0) {
    update.capture.ranks[rank] = toy_trace(update.capture.script, text_, rank);
    callbacks.on_update(update);
  }
  void find_breaks() {
    update.capture.dynamo = toy_trace(update.capture.script, text_, 0, /*dynamo=*/true);
    callbacks.on_update(update);
  }
  void finish() {
    update.capture.finished = true;
    callbacks.on_update(update);
    callbacks.on_busy(update.key, false);
  }

  Scheduler::Callbacks callbacks;
  std::map<std::string, CaptureRequest> targets;
  std::map<std::string, std::string> buffers;
  std::vector<std::string> calls;
  CaptureUpdate update;

 private:
  std::string text_;
};

}  // namespace shardlens::testing
