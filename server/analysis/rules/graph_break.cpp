#include <algorithm>
#include <string>

#include <fmt/format.h>

#include "server/analysis/evidence.h"
#include "server/analysis/failures.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/wording.h"

namespace shardlens::rules {
namespace {

Diagnostic of_break(const Trace& trace, const Fact& fact) {
  const bool intended = fact.flag("intended");
  const bool fatal = fact.flag("fullgraph");
  const bool compiled = fact.flag("compiled");
  const std::string id = fact.text("id");
  const std::string title = first_line(fact.text(fact.text("title").empty() ? "reason" : "title"));
  Diagnostic diagnostic{
      .severity = compiled && (!intended || fatal) ? Severity::kWarning : Severity::kNote,
      .message = fmt::format(
          "{}{}: {}", compiled ? "graph break" : "`torch.compile` would break its graph here",
          id.empty() ? "" : " (" + id + ")", title),
      .location = trace.location_of_frame(fact.frame),
      .url = fact.text("url")};
  if (const bool is_ddp = fact.flag("in_ddp"); intended || is_ddp) {
    diagnostic.notes.push_back(
        fmt::format("torch breaks here on purpose: {}'s hooks run outside the graph",
                    is_ddp ? "DDP" : "FSDP2"));
    diagnostic.help.emplace_back(is_ddp ? "compile the model, and not the code that calls it"
                                        : "compile each block, and not the model around them");
  } else {
    if (const std::string reason = fact.text("reason"); !reason.empty() && reason != title) {
      diagnostic.notes.push_back(reason);
    }
    diagnostic.help = fact.list("hints");
  }
  if (fatal) {
    diagnostic.label = "with `fullgraph=True`, a real run raises here";
  }
  relate_callers(diagnostic, trace, fact.frame);
  return diagnostic;
}

Diagnostic of_skipped_frame(const Trace& trace, const Fact& fact) {
  return {
      .severity = Severity::kNote,
      .message = fmt::format("Dynamo {} `{}`: {}", fact.flag("compiled") ? "skips" : "would skip",
                             fact.text("function"), first_line(fact.text("reason"))),
      .location = trace.location_of_frame(fact.frame),
      .notes = {"it runs in Python, and further breaks in it stay hidden until this one is gone"}};
}

/// Whether a recorded rank ended in the same way, which another rule reports.
bool also_recorded(const Evidence& evidence, const Trace& dynamo, const Fact& ending) {
  return std::ranges::any_of(evidence.ranks(), [&](const Trace* trace) {
    return std::ranges::any_of(trace->facts, [&](const Fact& fact) {
      return fact.kind == ending.kind &&
             trace->location_of_frame(fact.frame) == dynamo.location_of_frame(ending.frame);
    });
  });
}

/// Dynamo cannot trace a call that is simply wrong, and then gives up on the functions around it.
/// Such a fact only repeats the exception that ended a rank.
bool repeats_exception(const Evidence& evidence, const Trace& dynamo, const Fact& fact) {
  const Location place = dynamo.location_of_frame(fact.frame);
  return std::ranges::any_of(evidence.failures(), [&](const Failure& failure) {
    const Trace& trace = *failure.trace;
    for (Id frame = failure.fact->frame; frame != kNone; frame = trace.frames[frame].caller) {
      const Location raised = trace.location_of_frame(frame);
      const bool is_there =
          fact.kind == "frame_skipped"
              ? raised.file == place.file && trace.frames[frame].function == fact.text("function")
              : raised == place;
      if (is_there) {
        return true;
      }
    }
    return false;
  });
}

void find_graph_break(const Evidence& evidence, Findings& findings) {
  if (!evidence.capture().dynamo) {
    return;
  }
  const Trace& trace = *evidence.capture().dynamo;
  const bool script_failed =
      std::ranges::count(evidence.ranks(), Trace::Ending::kRaised, &Trace::ending) > 0;
  for (const Fact& fact : trace.facts) {
    if (script_failed && (fact.flag("raises") ||
                          (fact.kind != "limit" && repeats_exception(evidence, trace, fact)))) {
      continue;
    }
    if ((fact.flag("intended") || fact.flag("in_ddp")) && !fact.flag("compiled")) continue;
    if (fact.kind == "graph_break") {
      findings.push_back(of_break(trace, fact));
    } else if (fact.kind == "frame_skipped") {
      findings.push_back(of_skipped_frame(trace, fact));
    } else if ((fact.kind == "limit" && !also_recorded(evidence, trace, fact)) ||
               (fact.kind == "exception" && !script_failed)) {
      findings.push_back(
          {.severity = Severity::kNote,
           .message = "the search for graph breaks ended here: " + first_line(fact.text("message")),
           .location = trace.location_of_frame(fact.frame),
           .notes = {"breaks in code that runs later were not looked for"}});
    }
  }
}

}  // namespace

const Rule kGraphBreak{
    .name = "graph-break",
    .severity = Severity::kWarning,
    .severity_note = "warning under `torch.compile`, else note",
    .summary = "Dynamo cannot trace this line",
    .explanation = R"(At a break, `torch.compile` ends its graph, runs the line in Python and
starts another graph. Nothing is fused, and no collective is overlapped, across it. With
`fullgraph=True` it is an exception. Code that the script does not compile is traced as well, and
its breaks are notes.

A break inside a loop or a `try` block makes Dynamo skip the whole function, which hides the
breaks after it. A note marks each such function.)",
    .bad = R"py(
@torch.compile(backend="eager")
def step(x):
    print("step")
    return x.sin() + 1

step(torch.randn(4))
)py",
    .good = R"py(
@torch.compile(backend="eager")
def step(x):
    return x.sin() + 1

print("step")
step(torch.randn(4))
)py",
    .check = find_graph_break,
};

}  // namespace shardlens::rules
