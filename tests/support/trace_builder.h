#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/trace/notation.h"
#include "server/trace/trace.h"

namespace shardlens::testing {

/// Writes a small trace the way that a script would run:
///
///     TraceBuilder run(/*rank=*/0, /*world_size=*/2);
///     run.file("/p/train.py", "y = x @ w\n");
///     const Id mesh = run.mesh({{"tp", 2}});
///     const Id x = run.dtensor("f32[8, 4]", mesh, "S(1)");
///     const Id w = run.dtensor("f32[4, 4]", mesh, "S(0)");
///     run.at("x @ w");
///     const Id y = run.dtensor_op("aten.mm.default", {x, w}, "f32[8, 4]", "P(sum)");
///     run.seen("y", y);
///     const Id full = run.redistribute(y, "R");  // With its all-reduce.
///     const auto trace = run.build();
///
/// For anything else, change `trace` and `context` directly.
class TraceBuilder {
 public:
  using Ids = std::vector<Id>;

  explicit TraceBuilder(int rank = 0, int world_size = 2) {
    trace.rank = rank;
    trace.world_size = world_size;
    trace.torch_version = "2.14.1";
    trace.ending = Trace::Ending::kFinished;
  }

  Trace trace;
  Context context{.phase = Phase::kForward};  ///< Of the ops that follow.
  Id origin = kNone;                          ///< Likewise.

  [[nodiscard]] std::shared_ptr<const Trace> build() const {
    auto result = std::make_shared<Trace>(trace);
    for (const Id op : open_) {
      result->ops[op].end = now();
    }
    return result;
  }

  // The user's code.

  /// Adds a file, in which `range`, `at` and `seen` then search.
  Id file(std::string path, std::string text) {
    return append(trace.files, {std::move(path), std::move(text)});
  }

  /// The range of `snippet` in the latest file, after `skip` earlier occurrences.
  Id range(std::string_view snippet, int skip = 0) {
    const std::string& text = trace.files.at(trace.files.size() - 1).text;
    std::size_t begin = text.find(snippet);
    for (; skip > 0 && begin != std::string::npos; --skip) {
      begin = text.find(snippet, begin + 1);
    }
    if (begin == std::string::npos) {
      throw std::invalid_argument("not in the file: " + std::string(snippet));
    }
    const SourceRange found{static_cast<Id>(trace.files.size() - 1),
                            {point(text, begin), point(text, begin + snippet.size())}};
    return intern(trace.ranges, found, [&](const SourceRange& other) {
      return other.file == found.file && other.range == found.range;
    });
  }

  /// Puts the following ops at `snippet`, and returns that frame.
  Id at(std::string_view snippet, int skip = 0, Id caller = kNone,
        const std::string& function = "forward") {
    const Frame frame{range(snippet, skip), function, caller};
    return context.frame = intern(trace.frames, frame, [&](const Frame& other) {
             return other.range == frame.range && other.function == function &&
                    other.caller == caller;
           });
  }

  /// Adds a module, and puts the following ops in it.
  Id module(std::string path, std::string class_name, Id parent = kNone) {
    return context.module = append(trace.modules, {std::move(path), std::move(class_name), parent});
  }

  /// Adds an `annotate` region inside the current one, and puts the following ops in it.
  Id region(std::string name) {
    return context.region = append(trace.regions, {std::move(name), "annotate", context.region});
  }

  // Meshes and tensors.

  /// A mesh over the first ranks, with a group for each axis.
  Id mesh(const std::vector<std::pair<std::string, int>>& axes) {
    Mesh result{.device = "cuda"};
    int stride = 1;
    for (const auto& axis : axes) {
      stride *= axis.second;
    }
    for (const auto& [name, size] : axes) {
      stride /= size;
      const int coordinate = trace.rank / stride % size;
      Group members{.name = name};
      for (int index = 0; index < size; ++index) {
        members.ranks.push_back(trace.rank + ((index - coordinate) * stride));
      }
      result.names.push_back(name);
      result.shape.push_back(size);
      result.coordinate.push_back(coordinate);
      result.groups.push_back(append(trace.groups, std::move(members)));
    }
    return append(trace.meshes, std::move(result));
  }

  [[nodiscard]] Id group(Id mesh, int axis = 0) const { return trace.meshes[mesh].groups[axis]; }

  /// A plain tensor, such as "f32[8, 32]", with a storage of its own.
  Id tensor(std::string_view type) { return fresh(parse_type(type)); }

  /// A plain tensor in the storage of `base`.
  Id alias(Id base, std::string_view type, std::int64_t offset = 0) {
    return add_value(parse_type(type), trace.values[base].storage, offset, kNone);
  }

  /// A DTensor of a global type, placed like "S(0) P(sum) R", around `shard` or a new tensor.
  Id dtensor(std::string_view type, Id mesh, std::string_view placements, Id shard = kNone) {
    TensorType global = parse_type(type);
    global.mesh = mesh;
    global.placements = parse_placements(placements);
    if (shard == kNone) {
      shard = fresh(shard_type(global));
    }
    return add_value(global, trace.values[shard].storage, 0, shard);
  }

  [[nodiscard]] Id local(Id value) const {
    return trace.values[value].local == kNone ? value : trace.values[value].local;
  }

  // Ops. A call without arguments gets one for each input.

  /// A local op with the given outputs. Returns the op.
  Id add_op(Call call, const Ids& inputs, const Ids& outputs) {
    const Id op = begin_op(std::move(call), inputs, false);
    finish_op(op, outputs);
    return op;
  }

  /// A local op. Returns its new output, which for a view lies in the first input's storage.
  Id op(std::string name, const Ids& inputs, std::string_view type,
        Call::Kind kind = Call::Kind::kCompute) {
    const Id output = kind == Call::Kind::kView ? alias(inputs.at(0), type) : tensor(type);
    add_op({.name = std::move(name), .kind = kind}, inputs, {output});
    return output;
  }

  /// A local op that changes its first input. Returns the op.
  Id in_place(std::string name, const Ids& inputs) {
    return add_op({.name = std::move(name), .writes = {0}}, inputs, {inputs.at(0)});
  }

  /// A functional collective and its wait. Returns the result.
  Id collective(CollectiveKind kind, Id group, Id input, std::string_view type) {
    const Id output = tensor(type);
    const bool reduces = kind == CollectiveKind::kAllReduce ||
                         kind == CollectiveKind::kReduceScatter || kind == CollectiveKind::kReduce;
    Call call{.name = "_c10d_functional." + std::string(spell(kind)) + ".default",
              .kind = Call::Kind::kCollective};
    call.collective =
        Collective{.kind = kind,
                   .group = group,
                   .bytes = std::max(trace.type_of(input).bytes(), trace.type_of(output).bytes()),
                   .dtype = trace.type_of(input).dtype,
                   .reduce = reduces ? "sum" : "",
                   .sends = {0}};
    add_op(std::move(call), {input}, {output});
    add_op({.name = "_c10d_functional.wait_tensor.default", .kind = Call::Kind::kWait}, {output},
           {output});
    return output;
  }

  /// Opens a DTensor-level op, or a boundary if the name starts with "dtensor.". Returns the op.
  Id enter(std::string name, const Ids& inputs, std::vector<int> writes = {}) {
    const auto kind = name.starts_with("dtensor.") ? Call::Kind::kBoundary : Call::Kind::kCompute;
    return enter(Call{.name = std::move(name), .kind = kind, .writes = std::move(writes)}, inputs);
  }
  Id enter(Call call, const Ids& inputs) {
    open_.push_back(begin_op(std::move(call), inputs, true));
    return open_.back();
  }
  void leave(const Ids& outputs) {
    finish_op(open_.back(), outputs);
    open_.pop_back();
  }
  /// Leaves the open op by an exception.
  void fail() {
    trace.ops[open_.back()].end = now();
    open_.pop_back();
  }

  /// An op on DTensors that one local op carries out. The result is on the first input's mesh.
  Id dtensor_op(const std::string& name, const Ids& inputs, std::string_view type,
                std::string_view placements) {
    enter(name, inputs);
    const Id output = dtensor(type, trace.type_of(inputs.at(0)).mesh, placements);
    Ids shards;
    for (const Id input : inputs) {
      shards.push_back(local(input));
    }
    add_op({.name = name}, shards, {local(output)});
    leave({output});
    return output;
  }

  Id to_local(Id value) {
    const Id shard = alias(local(value), spell_shape(trace.type_of(local(value))));
    enter("dtensor.to_local", {value});
    add_op({.name = "aten.view.default", .kind = Call::Kind::kView}, {local(value)}, {shard});
    leave({shard});
    return shard;
  }

  Id from_local(Id value, std::string_view type, Id mesh, std::string_view placements) {
    enter("dtensor.from_local", {value});
    const Id shard =
        op("aten.view.default", {value}, spell_shape(trace.type_of(value)), Call::Kind::kView);
    const Id output = dtensor(type, mesh, placements, shard);
    leave({output});
    return output;
  }

  /// A redistribution with the collectives that it needs; an implicit one inside an open op.
  Id redistribute(Id value, std::string_view placements) {
    enter(open_.empty() ? "dtensor.redistribute" : "dtensor.implicit_redistribute", {value});
    TensorType type = trace.type_of(value);
    const std::vector<Placement> wanted = parse_placements(placements);
    Id shard = local(value);
    for (int axis = static_cast<int>(wanted.size()) - 1; axis >= 0; --axis) {
      const Placement from = std::exchange(type.placements[axis], wanted[axis]);
      if (from == wanted[axis]) {
        continue;
      }
      const std::string result = spell_shape(shard_type(type));
      const bool to_shard = wanted[axis].kind == Placement::Kind::kShard;
      if (from.kind == Placement::Kind::kReplicate) {
        shard = op("aten.clone.default", {shard}, result);
      } else if (from.kind == Placement::Kind::kPartial) {
        shard = collective(to_shard ? CollectiveKind::kReduceScatter : CollectiveKind::kAllReduce,
                           group(type.mesh, axis), shard, result);
      } else {
        shard = collective(to_shard ? CollectiveKind::kAllToAll : CollectiveKind::kAllGather,
                           group(type.mesh, axis), shard, result);
      }
    }
    const Id output = dtensor(spell_shape(type), type.mesh, placements, shard);
    leave({output});
    return output;
  }

  // Observations.

  void seen(std::string_view snippet, Id value, int skip = 0) {
    const Id where = range(snippet, skip);
    trace.sightings.push_back(
        {.range = where, .context = current_context(), .id = value, .before = now()});
  }
  void gradient(Id value, Id gradient) { trace.gradients.push_back({value, gradient, now()}); }
  /// Returns the value.
  Id role(Id value, Role::Kind kind, std::string name = {}) {
    trace.roles.push_back({value, kind, std::move(name), context.module, now()});
    return value;
  }
  void digest(Id value, std::string hash, bool of_random_state = false) {
    trace.digests.push_back({value, std::move(hash), of_random_state, now()});
  }
  /// A fact at the current frame.
  void fact(std::string kind, decltype(Fact::fields) fields = {}, Id op = kNone) {
    trace.facts.push_back({std::move(kind), context.frame, op, now(), std::move(fields)});
  }
  void free(Id value) { trace.storage_changes.push_back({trace.values[value].storage, 0, now()}); }

  /// How many ops have begun: the id of the next one.
  [[nodiscard]] Id now() const { return static_cast<Id>(trace.ops.size()); }

 private:
  template <typename T>
  static Id append(std::vector<T>& table, T entry) {
    table.push_back(std::move(entry));
    return static_cast<Id>(table.size() - 1);
  }

  template <typename T, typename Same>
  static Id intern(std::vector<T>& table, const T& entry, const Same& same) {
    const auto found = std::find_if(table.begin(), table.end(), same);
    return found == table.end() ? append(table, entry) : static_cast<Id>(found - table.begin());
  }

  static Point point(std::string_view text, std::size_t offset) {
    const std::string_view before = text.substr(0, offset);
    return {static_cast<int>(std::count(before.begin(), before.end(), '\n')) + 1,
            static_cast<int>(offset - (before.rfind('\n') + 1))};
  }

  static TensorType parse_type(std::string_view text) {
    TensorType type{.dtype = std::string(text.substr(0, text.find('[')))};
    type.item_bytes = std::stoi(type.dtype.substr(type.dtype.find_first_of("0123456789"))) / 8;
    std::istringstream sizes{std::string(text.substr(type.dtype.size()))};
    char separator = 0;
    for (std::int64_t size = 0; sizes >> separator >> size;) {
      type.shape.push_back(size);
    }
    return type;
  }

  static std::vector<Placement> parse_placements(std::string_view text) {
    std::vector<Placement> placements;
    std::istringstream words{std::string(text)};
    for (std::string word; words >> word;) {
      Placement placement{.text = word};
      if (word.starts_with("S(")) {
        placement.kind = Placement::Kind::kShard;
        placement.dim = std::stoi(word.substr(2));
      } else if (word.starts_with("P(")) {
        placement.kind = Placement::Kind::kPartial;
        placement.reduce = word.substr(2, word.size() - 3);
      }
      placements.push_back(placement);
    }
    return placements;
  }

  [[nodiscard]] TensorType shard_type(const TensorType& global) const {
    TensorType type{.dtype = global.dtype, .item_bytes = global.item_bytes, .shape = global.shape};
    const Mesh& mesh = trace.meshes[global.mesh];
    for (std::size_t axis = 0; axis < global.placements.size(); ++axis) {
      if (global.placements[axis].kind == Placement::Kind::kShard) {
        std::int64_t& size = type.shape.at(global.placements[axis].dim);
        const std::int64_t chunk = (size + mesh.shape[axis] - 1) / mesh.shape[axis];
        size = std::clamp<std::int64_t>(size - (chunk * mesh.coordinate[axis]), 0, chunk);
      }
    }
    return type;
  }

  Id fresh(const TensorType& type) {
    return add_value(type, append(trace.storages, {type.bytes(), now()}), 0, kNone);
  }

  Id add_value(TensorType type, Id storage, std::int64_t offset, Id shard) {
    type.strides.assign(type.shape.size(), 1);
    for (std::size_t dim = type.shape.size(); dim > 1; --dim) {
      type.strides[dim - 2] = type.strides[dim - 1] * type.shape[dim - 1];
    }
    const Id interned = intern(trace.types, type, [&](const TensorType& other) {
      return other.mesh == type.mesh && spell_type(other) == spell_type(type);
    });
    return append(
        trace.values,
        {.type = interned, .storage = storage, .offset = offset, .local = shard, .before = now()});
  }

  Id current_context() {
    return intern(trace.contexts, context, [&](const Context& other) {
      return other.frame == context.frame && other.module == context.module &&
             other.region == context.region && other.phase == context.phase &&
             other.step == context.step && other.agent == context.agent &&
             other.recompute == context.recompute && other.stream == context.stream;
    });
  }

  Id begin_op(Call call, const Ids& inputs, bool compound) {
    if (call.arguments.empty()) {
      for (std::size_t position = 0; position < inputs.size(); ++position) {
        call.arguments.push_back(
            {.kind = Argument::Kind::kTensor, .integer = static_cast<std::int64_t>(position)});
      }
    }
    const Op op{.call = append(trace.calls, std::move(call)),
                .context = current_context(),
                .parent = open_.empty() ? kNone : open_.back(),
                .end = now() + 1,
                .origin = origin,
                .first_input = static_cast<std::uint32_t>(trace.operands.size()),
                .input_count = static_cast<std::uint32_t>(inputs.size()),
                .compound = compound,
                .failed = true};
    trace.operands.insert(trace.operands.end(), inputs.begin(), inputs.end());
    return append(trace.ops, op);
  }

  void finish_op(Id index, const Ids& outputs) {
    Op& op = trace.ops[index];
    op.end = now();
    op.failed = false;
    op.first_output = static_cast<std::uint32_t>(trace.operands.size());
    op.output_count = static_cast<std::uint32_t>(outputs.size());
    trace.operands.insert(trace.operands.end(), outputs.begin(), outputs.end());
    const auto inputs = trace.inputs(op);
    for (const Id output : outputs) {
      if (trace.values[output].producer == kNone &&
          std::find(inputs.begin(), inputs.end(), output) == inputs.end()) {
        trace.values[output].producer = index;
      }
    }
  }

  Ids open_;
};

}  // namespace shardlens::testing
