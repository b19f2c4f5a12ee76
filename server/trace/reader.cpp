#include "server/trace/reader.h"

#include <algorithm>
#include <utility>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "server/trace/record_fields.h"
#include "server/trace/spellings.h"

namespace shardlens {
namespace {

using record_fields::amount;
using record_fields::array;
using record_fields::boolean;
using record_fields::choice;
using record_fields::id;
using record_fields::Json;
using record_fields::member;
using record_fields::natural;
using record_fields::optional_id;
using record_fields::refuse;
using record_fields::text;

constexpr std::size_t kMaxNesting = 256;
constexpr int kMadeUpFlag = 1;
constexpr int kMetaFlag = 2;

Id ops_begun(const Trace& trace) { return static_cast<Id>(trace.ops.size()); }

void expect_fields(const Json& record, std::size_t count) {
  if (record.size() != count + 1) {
    refuse(text(record[0], "tag"),
           fmt::format("takes {} fields, not {}", count, record.size() - 1));
  }
}

/// Whether the record has its last field, which may be left out when it is 0 or false.
bool has_last_field(const Json& record, std::size_t count) {
  const bool is_left_out = record.size() == count;
  expect_fields(record, is_left_out ? count - 1 : count);
  return !is_left_out;
}

const Json& only_field(const Json& record) {
  expect_fields(record, 1);
  return record[1];
}

void check_values(const Json& values, std::string_view what, const Trace& trace) {
  for (const Json& value : array(values, what)) {
    id(value, what, trace.values.size());
  }
}

std::size_t inputs_needed(const std::vector<Argument>& arguments) {
  std::size_t count = 0;
  for (const Argument& argument : arguments) {
    count = std::max(count, argument.kind == Argument::Kind::kTensor
                                ? static_cast<std::size_t>(argument.integer) + 1
                                : inputs_needed(argument.items));
  }
  return count;
}

void begin(const Json& object, Trace& trace) {
  const int world_size = natural(member(object, "world_size"), "world_size");
  const int rank = natural(member(object, "rank"), "rank");
  if (rank >= world_size) {
    refuse("rank", "must be below `world_size`");
  }
  trace.torch_version = text(member(object, "torch"), "torch");
  trace.world_size = world_size;
  trace.rank = rank;
}

Value read_value(const Json& record, const Trace& trace) {
  expect_fields(record, 5);
  const int flags = natural(record[5], "flags");
  const Value value{.type = id(record[1], "type", trace.types.size()),
                    .storage = optional_id(record[2], "storage", trace.storages.size()),
                    .offset = amount(record[3], "offset"),
                    .local = optional_id(record[4], "local", trace.values.size()),
                    .before = ops_begun(trace),
                    .made_up = (flags & kMadeUpFlag) != 0,
                    .meta = (flags & kMetaFlag) != 0};
  if (trace.types[value.type].is_dtensor() != (value.local != kNone)) {
    refuse("local", "must be given for a DTensor, and for nothing else");
  }
  return value;
}

SourceRange read_range(const Json& record, const Trace& trace) {
  expect_fields(record, 5);
  return {.file = id(record[1], "file", trace.files.size()),
          .range = {.begin = {natural(record[2], "line"), natural(record[3], "column")},
                    .end = {natural(record[4], "end_line"), natural(record[5], "end_column")}}};
}

Context read_context(const Json& record, const Trace& trace) {
  const bool has_stream = has_last_field(record, 8);
  return {.frame = optional_id(record[1], "frame", trace.frames.size()),
          .module = optional_id(record[2], "module", trace.modules.size()),
          .region = optional_id(record[3], "region", trace.regions.size()),
          .phase = choice<Phase>(record[4], "phase", kPhaseNames),
          .step = natural(record[5], "step"),
          .agent = text(record[6], "agent"),
          .recompute = boolean(record[7], "recompute"),
          .stream = has_stream ? natural(record[8], "stream") : 0};
}

Storage read_storage(const Json& record, const Trace& trace) {
  const bool on_host = has_last_field(record, 2) && boolean(record[2], "on_host");
  return {.bytes = amount(record[1], "bytes"), .before = ops_begun(trace), .on_host = on_host};
}

Sighting read_sighting(const Json& record, const Trace& trace) {
  expect_fields(record, 5);
  const auto subject = choice<Sighting::Subject>(record[3], "subject", kSubjectNames);
  const std::array sizes{trace.values.size(), trace.modules.size(), trace.meshes.size()};
  return {.range = id(record[1], "range", trace.ranges.size()),
          .context = id(record[2], "context", trace.contexts.size()),
          .subject = subject,
          .id = id(record[4], "id", sizes.at(static_cast<std::size_t>(subject))),
          .label = text(record[5], "label"),
          .before = ops_begun(trace)};
}

void add_module(const Json& object, Trace& trace) {
  const Id index = id(member(object, "id"), "id", trace.modules.size() + 1);
  Module module{.path = text(member(object, "path"), "path")};
  module.class_name = text(member(object, "class"), "class");
  module.parent = optional_id(member(object, "parent"), "parent", trace.modules.size());
  module.forward = optional_id(member(object, "forward"), "forward", trace.ranges.size());
  for (Id above = module.parent; above != kNone; above = trace.modules[above].parent) {
    if (above == index) {
      refuse("parent", "makes the module its own ancestor");
    }
  }
  trace.modules.resize(std::max(trace.modules.size(), static_cast<std::size_t>(index) + 1));
  trace.modules[index] = std::move(module);
}

/// The records that tell of tensors. False for any other tag.
bool add_tensor_record(std::string_view tag, const Json& record, Trace& trace) {
  const Id before = ops_begun(trace);
  if (tag == "value") {
    trace.values.push_back(read_value(record, trace));
  } else if (tag == "storage") {
    trace.storages.push_back(read_storage(record, trace));
  } else if (tag == "resize") {
    expect_fields(record, 2);
    trace.storage_changes.push_back(
        {id(record[1], "storage", trace.storages.size()), amount(record[2], "bytes"), before});
  } else if (tag == "wait") {
    expect_fields(record, 2);
    const Id op = id(record[1], "op", trace.ops.size());
    if (!trace.calls[trace.ops[op].call].collective) {
      refuse("op", "is no collective");
    }
    trace.waits.push_back(
        {op,
         static_cast<int>(record_fields::integer(record[2], "source", -1, trace.world_size - 1)),
         before});
  } else if (tag == "batch") {
    expect_fields(record, 2);
    trace.batches.push_back(
        {id(record[1], "first", trace.ops.size()), id(record[2], "last", trace.ops.size())});
  } else if (tag == "seen") {
    trace.sightings.push_back(read_sighting(record, trace));
  } else if (tag == "gradient") {
    expect_fields(record, 2);
    trace.gradients.push_back({id(record[1], "value", trace.values.size()),
                               id(record[2], "gradient", trace.values.size()), before});
  } else if (tag == "digest") {
    expect_fields(record, 3);
    trace.digests.push_back({.value = id(record[1], "value", trace.values.size()),
                             .hash = text(record[2], "hash"),
                             .of_random_state = boolean(record[3], "of_random_state"),
                             .before = before});
  } else if (tag == "role") {
    trace.roles.push_back(record_fields::read_role(only_field(record), trace));
  } else if (tag == "type") {
    trace.types.push_back(record_fields::read_type(only_field(record), trace));
  } else if (tag == "group") {
    trace.groups.push_back(record_fields::read_group(only_field(record)));
  } else if (tag == "mesh") {
    trace.meshes.push_back(record_fields::read_mesh(only_field(record), trace));
  } else {
    return false;
  }
  return true;
}

/// The records that tell of the user's code. False for any other tag.
bool add_source_record(std::string_view tag, const Json& record, Trace& trace) {
  if (tag == "context") {
    trace.contexts.push_back(read_context(record, trace));
  } else if (tag == "frame") {
    expect_fields(record, 3);
    trace.frames.push_back({.range = id(record[1], "range", trace.ranges.size()),
                            .function = text(record[2], "function"),
                            .caller = optional_id(record[3], "caller", trace.frames.size())});
  } else if (tag == "range") {
    trace.ranges.push_back(read_range(record, trace));
  } else if (tag == "module") {
    add_module(only_field(record), trace);
  } else if (tag == "region") {
    const Json& object = only_field(record);
    trace.regions.push_back(
        {.name = text(member(object, "name"), "name"),
         .kind = text(member(object, "kind"), "kind"),
         .parent = optional_id(member(object, "parent"), "parent", trace.regions.size())});
  } else if (tag == "file") {
    const Json& object = only_field(record);
    trace.files.push_back({.path = text(member(object, "path"), "path"),
                           .text = text(member(object, "text"), "text")});
  } else if (tag == "fact") {
    trace.facts.push_back(record_fields::read_fact(only_field(record), trace));
  } else {
    return false;
  }
  return true;
}

}  // namespace

TraceReader::TraceReader(std::size_t max_records)
    : trace_(std::make_shared<Trace>()), max_records_(max_records) {}

void TraceReader::add(const Json& record) {
  if (records_ == max_records_) {
    throw TraceTooLong(fmt::format("the trace has more than {} records", max_records_));
  }
  if (std::exchange(shared_, false)) {
    trace_ = std::make_shared<Trace>(*trace_);
  }
  try {
    dispatch(record);
  } catch (const BadRecord& error) {
    throw BadRecord(fmt::format("record {} of the trace: {}", records_ + 1, error.what()));
  }
  ++records_;
}

void TraceReader::add_all(const Json& records) {
  for (const Json& record : array(records, "records")) {
    add(record);
  }
}

void TraceReader::add_lines(std::string_view text) {
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
    if (line.find_first_not_of(" \t\r") != std::string_view::npos) {
      add(Json::parse(line, nullptr, /*allow_exceptions=*/false));
    }
  }
}

std::shared_ptr<const Trace> TraceReader::snapshot() {
  if (!std::exchange(shared_, true)) {
    for (const Id op : open_ops_) {
      trace_->ops[op].end = ops_begun(*trace_);
    }
  }
  return trace_;
}

std::optional<std::string> TraceReader::take_mark() { return std::exchange(mark_, std::nullopt); }

void TraceReader::dispatch(const Json& record) {
  if (!record.is_array() || record.empty()) {
    throw BadRecord("it is not a JSON array that starts with a tag");
  }
  const std::string_view tag = text(record[0], "tag");
  if (begun() == (tag == "begin")) {
    refuse("begin", "must be the first record, and no other");
  }
  if (tag == "op" || tag == "enter") {
    add_op(record, tag == "enter");
  } else if (tag == "leave") {
    leave(record);
  } else if (add_tensor_record(tag, record, *trace_) || add_source_record(tag, record, *trace_)) {
    return;
  } else if (tag == "call") {
    add_call(record);
  } else if (tag == "mark") {
    mark_ = text(only_field(record), "name");
  } else if (tag == "begin") {
    begin(only_field(record), *trace_);
  } else if (tag == "end") {
    const auto ending = choice<Trace::Ending>(only_field(record), "ending", kEndingNames);
    if (ended() || ending == Trace::Ending::kNotYet) {
      refuse("end", "must come once, and say how the run ended");
    }
    trace_->ending = ending;
  } else {
    refuse(tag, "is no known tag");
  }
}

void TraceReader::add_call(const Json& record) {
  Call call = record_fields::read_call(only_field(record), *trace_);
  std::size_t needed = inputs_needed(call.arguments);
  const auto need = [&needed](const std::vector<int>& positions) {
    for (const int position : positions) {
      needed = std::max(needed, static_cast<std::size_t>(position) + 1);
    }
  };
  need(call.writes);
  if (call.collective) {
    need(call.collective->sends);
  }
  inputs_needed_.push_back(needed);
  trace_->calls.push_back(std::move(call));
}

void TraceReader::add_op(const Json& record, bool compound) {
  Trace& trace = *trace_;
  expect_fields(record, compound ? 4 : 5);
  const Id index = ops_begun(trace);
  const Json& inputs = record[4];
  check_values(inputs, "inputs", trace);
  const Op op{.call = id(record[1], "call", trace.calls.size()),
              .context = id(record[2], "context", trace.contexts.size()),
              .parent = open_ops_.empty() ? kNone : open_ops_.back(),
              .end = index + 1,
              .origin = optional_id(record[3], "origin", trace.ops.size()),
              .first_input = static_cast<std::uint32_t>(trace.operands.size()),
              .input_count = static_cast<std::uint32_t>(inputs.size()),
              .compound = compound,
              .failed = true};
  if (inputs.size() < inputs_needed_[op.call]) {
    refuse("inputs", fmt::format("has {} values, but the call refers to {}", inputs.size(),
                                 inputs_needed_[op.call]));
  }
  if (compound && open_ops_.size() == kMaxNesting) {
    refuse("enter", "is nested too deeply");
  }
  if (!compound && !record[5].is_null()) {
    check_values(record[5], "outputs", trace);
  }
  for (const Json& input : inputs) {
    trace.operands.push_back(input.get<Id>());
  }
  trace.ops.push_back(op);
  if (compound) {
    open_ops_.push_back(index);
  } else {
    set_outputs(index, record[5]);
  }
}

void TraceReader::leave(const Json& record) {
  const Json& outputs = only_field(record);
  if (open_ops_.empty()) {
    refuse("leave", "follows no `enter`");
  }
  if (!outputs.is_null()) {
    check_values(outputs, "outputs", *trace_);
  }
  trace_->ops[open_ops_.back()].end = ops_begun(*trace_);
  set_outputs(open_ops_.back(), outputs);
  open_ops_.pop_back();
}

void TraceReader::set_outputs(Id op, const Json& outputs) {
  if (outputs.is_null()) {
    return;
  }
  Trace& trace = *trace_;
  Op& finished = trace.ops[op];
  finished.failed = false;
  finished.first_output = static_cast<std::uint32_t>(trace.operands.size());
  finished.output_count = static_cast<std::uint32_t>(outputs.size());
  for (const Json& field : outputs) {
    const auto output = field.get<Id>();
    trace.operands.push_back(output);
    const auto inputs = trace.inputs(finished);
    if (trace.values[output].producer == kNone &&
        std::ranges::find(inputs, output) == inputs.end()) {
      trace.values[output].producer = op;
    }
  }
}

std::shared_ptr<const Trace> read_trace(std::string_view text) {
  TraceReader reader;
  reader.add_lines(text);
  return reader.snapshot();
}

}  // namespace shardlens
