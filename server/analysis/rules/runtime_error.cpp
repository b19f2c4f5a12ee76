#include <algorithm>
#include <cstddef>
#include <ranges>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/failures.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/uneven.h"
#include "server/analysis/wording.h"

namespace shardlens::rules {
namespace {

constexpr std::size_t kLinesOfMessage = 6;

void add_rest_of_message(Diagnostic& diagnostic, std::string_view message) {
  message.remove_prefix(std::min(message.find_first_not_of(" \t\r\n"), message.size()));
  for (std::size_t shown = 0; shown < kLinesOfMessage;) {
    const std::size_t end = message.find('\n');
    if (end == std::string_view::npos) {
      return;
    }
    message.remove_prefix(end + 1);
    std::string line = first_line(message.substr(0, message.find('\n')));
    // That line repeats the operands in DTensor's internal notation.
    if (!line.empty() && !line.starts_with("Sharding propagation failed")) {
      diagnostic.notes.push_back(std::move(line));
      ++shown;
    }
  }
}

/// `from_local` takes all shards to be as large as this one, which goes wrong only later.
void explain_uneven_shard(Diagnostic& diagnostic, const Failure& failure) {
  const Trace& trace = *failure.trace;
  if (failure.fact->op == kNone || !trace.ops[failure.fact->op].compound) {
    return;
  }
  for (const Op& op : trace.ops | std::views::reverse) {
    if (trace.calls[op.call].name != "dtensor.to_local" || op.input_count == 0) {
      continue;
    }
    const TensorType& type = trace.type_of(trace.inputs(op)[0]);
    if (const auto uneven = uneven_split(trace, type)) {
      diagnostic.notes.push_back(
          fmt::format("before this, a dimension of {} was split unevenly over {}={} and made "
                      "local; `from_local` then takes every shard to be as large as its own",
                      uneven->size, uneven->axis, uneven->ranks));
      diagnostic.help.push_back(fmt::format(
          "make that size a multiple of {}, or keep DTensors with `use_local_output=False`",
          uneven->ranks));
      relate(diagnostic, trace.location_of(op), "the uneven shard becomes a plain tensor here");
    }
    return;
  }
}

/// What goes wrong when a script is started in another way than its author starts it.
void explain_start(Diagnostic& diagnostic, const Failure& failure, const Capture& capture) {
  const std::string type = failure.fact->text("type");
  if (type == "SystemExit") {
    const bool by_status = failure.fact->text("message").starts_with("the script exited");
    if (by_status && failure.trace->rank == 0) diagnostic.message += last_words(capture);
    diagnostic.help.emplace_back(
        "give it the arguments and world size that it expects, as in `--world-size N -- ARGUMENTS` "
        "or the target's `args` and `world-size`");
  } else if (type == "ModuleNotFoundError") {
    diagnostic.help.emplace_back(
        "`shardlens doctor` shows which Python ran the script; name another with --python or the "
        "`python` key, or give the target `env = { PYTHONPATH = \"...\" }`");
  }
}

void find_runtime_error(const Evidence& evidence, Findings& findings) {
  for (const Failure& failure : evidence.failures()) {
    if (failure.kind != Failure::Kind::kOther) {
      continue;
    }
    const std::string message = failure.fact->text("message");
    const std::string headline = first_line(message);
    Diagnostic diagnostic =
        failure.diagnose(failure.fact->text("type") + (headline.empty() ? "" : ": " + headline));
    add_rest_of_message(diagnostic, message);
    failure.describe_operands(diagnostic, evidence.sources());
    note_library_frame(diagnostic, *failure.fact);
    explain_uneven_shard(diagnostic, failure);
    explain_start(diagnostic, failure, evidence.capture());
    if (message.find("DTensorSpec") != std::string::npos &&
        message.find("graphable") != std::string::npos) {
      diagnostic.help.emplace_back(
          "`torch.export` does not take DTensors; `shardlens graph --source exported` gives the "
          "joint graph without it");
    }
    findings.push_back(std::move(diagnostic));
  }
}

}  // namespace

const Rule kRuntimeError{
    .name = "runtime-error",
    .severity = Severity::kError,
    .summary = "any other exception of the script",
    .explanation = R"(The script raised, as it would on a cluster. Everything before the exception
is still analysed. An exception that may come from the simulation is reported as
`simulation-limit` instead.)",
    .bad = R"py(
x = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)])
y = x @ x
)py",
    .good = R"py(
x = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)])
y = x.T @ x
)py",
    .check = find_runtime_error,
};

}  // namespace shardlens::rules
