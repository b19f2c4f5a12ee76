#include "server/trace/record_fields.h"

#include <algorithm>
#include <limits>
#include <vector>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "server/trace/reader.h"
#include "server/trace/spellings.h"

namespace shardlens::record_fields {
namespace {

constexpr std::int64_t kMaxInt = std::numeric_limits<int>::max();
constexpr std::int64_t kMaxAmount = std::int64_t{1} << 56;
constexpr int kMaxArgumentDepth = 32;

/// The member, or null when it is absent or null.
const Json* find(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

template <typename Read>
auto list(const Json& field, std::string_view what, const Read& read) {
  std::vector<std::decay_t<decltype(read(field, what))>> items;
  for (const Json& item : array(field, what)) {
    items.push_back(read(item, what));
  }
  return items;
}

Placement read_placement(const Json& object, const TensorType& type) {
  Placement placement;
  placement.kind = choice<Placement::Kind>(member(object, "kind"), "kind", kPlacementNames);
  placement.text = text(member(object, "text"), "text");
  if (placement.kind == Placement::Kind::kShard) {
    const auto dims = static_cast<std::int64_t>(type.shape.size());
    const std::int64_t dim = integer(member(object, "dim"), "dim", -dims, dims - 1);
    placement.dim = static_cast<int>(dim < 0 ? dim + dims : dim);
  }
  if (const Json* factor = find(object, "split_factor")) {
    placement.split_factor = std::max(1, natural(*factor, "split_factor"));
  }
  if (const Json* reduce = find(object, "reduce")) {
    placement.reduce = text(*reduce, "reduce");
  }
  return placement;
}

Argument read_tagged_argument(const Json& object, const Trace& trace) {
  if (object.size() != 1) {
    refuse("argument", "must be an object with one key");
  }
  const std::string key = object.begin().key();
  const Json& field = object.front();
  if (key == "tensor") {
    return {.kind = Argument::Kind::kTensor, .integer = natural(field, key)};
  }
  if (key == "group") {
    return {.kind = Argument::Kind::kGroup, .integer = id(field, key, trace.groups.size())};
  }
  if (key == "float") {
    using Limits = std::numeric_limits<double>;
    constexpr auto kNames = std::to_array<std::string_view>({"inf", "-inf", "nan"});
    constexpr std::array kValues{Limits::infinity(), -Limits::infinity(), Limits::quiet_NaN()};
    return {.kind = Argument::Kind::kFloat,
            .real = kValues.at(choice<std::size_t>(field, key, kNames))};
  }
  constexpr auto kNamed = std::to_array<std::string_view>(
      {"dtype", "device", "layout", "memory_format", "reduce", "object"});
  if (std::ranges::find(kNamed, key) == kNamed.end()) {
    refuse("argument", "has the unknown key `" + key + "`");
  }
  return {.kind = Argument::Kind::kNamed, .text = text(field, key)};
}

Argument read_argument(const Json& field, const Trace& trace, int depth) {
  if (field.is_null()) {
    return {};
  }
  if (field.is_boolean()) {
    return {.kind = Argument::Kind::kBool, .integer = field.get<bool>() ? 1 : 0};
  }
  if (field.is_number_integer()) {
    return {.kind = Argument::Kind::kInteger, .integer = field.get<std::int64_t>()};
  }
  if (field.is_number()) {
    return {.kind = Argument::Kind::kFloat, .real = field.get<double>()};
  }
  if (field.is_string()) {
    return {.kind = Argument::Kind::kString, .text = field.get<std::string>()};
  }
  if (field.is_object()) {
    return read_tagged_argument(field, trace);
  }
  if (depth == kMaxArgumentDepth) {
    refuse("argument", "is nested too deeply");
  }
  Argument argument{.kind = Argument::Kind::kList};
  for (const Json& item : array(field, "argument")) {
    argument.items.push_back(read_argument(item, trace, depth + 1));
  }
  return argument;
}

Collective read_collective(const Json& object, const Trace& trace) {
  Collective collective;
  collective.kind = choice<CollectiveKind>(member(object, "kind"), "kind", kCollectiveNames);
  collective.group = id(member(object, "group"), "group", trace.groups.size());
  collective.bytes = amount(member(object, "bytes"), "bytes");
  if (const Json* dtype = find(object, "dtype")) {
    collective.dtype = text(*dtype, "dtype");
  }
  if (const Json* reduce = find(object, "reduce")) {
    collective.reduce = text(*reduce, "reduce");
  }
  if (const Json* peer = find(object, "peer")) {
    collective.peer = static_cast<int>(integer(*peer, "peer", -1, kMaxInt));
  }
  collective.sends = list(member(object, "sends"), "sends", natural);
  if (const Json* backend = find(object, "backend")) {
    collective.nccl = text(*backend, "backend") == "nccl";
  }
  if (const Json* tag = find(object, "tag")) {
    collective.tag = integer(*tag, "tag", -kMaxInt, kMaxInt);
  }
  if (const Json* sent = find(object, "sent")) {
    collective.sent = list(*sent, "sent", amount);
    collective.received = list(member(object, "received"), "received", amount);
  }
  return collective;
}

}  // namespace

void refuse(std::string_view what, std::string_view problem) {
  throw BadRecord(fmt::format("`{}` {}", what, problem));
}

std::int64_t integer(const Json& field, std::string_view what, std::int64_t least,
                     std::int64_t most) {
  if (!field.is_number_integer()) {
    refuse(what, "must be an integer");
  }
  const auto value = field.get<std::int64_t>();
  if (value < least || value > most || (value < 0 && field.is_number_unsigned())) {
    refuse(what, fmt::format("is {}, outside {} to {}", field.dump(), least, most));
  }
  return value;
}

int natural(const Json& field, std::string_view what) {
  return static_cast<int>(integer(field, what, 0, kMaxInt));
}

std::int64_t amount(const Json& field, std::string_view what) {
  return integer(field, what, 0, kMaxAmount);
}

Id optional_id(const Json& field, std::string_view what, std::size_t size) {
  const std::int64_t value = integer(field, what, kNone, kMaxInt);
  if (value >= static_cast<std::int64_t>(size)) {
    refuse(what, fmt::format("refers to {}, which is not defined yet", value));
  }
  return static_cast<Id>(value);
}

Id id(const Json& field, std::string_view what, std::size_t size) {
  const Id value = optional_id(field, what, size);
  if (value == kNone) {
    refuse(what, "must not be -1");
  }
  return value;
}

bool boolean(const Json& field, std::string_view what) {
  return field.is_boolean() ? field.get<bool>() : integer(field, what, 0, 1) == 1;
}

const std::string& text(const Json& field, std::string_view what) {
  if (!field.is_string()) {
    refuse(what, "must be a string");
  }
  return field.get_ref<const std::string&>();
}

const Json& array(const Json& field, std::string_view what) {
  if (!field.is_array()) {
    refuse(what, "must be an array");
  }
  return field;
}

const Json& member(const Json& object, const char* key) {
  const Json* found = find(object, key);
  if (found == nullptr) {
    refuse(key, "is missing");
  }
  return *found;
}

namespace {

std::vector<int> read_ranks(const Json& field) {
  if (!field.is_object()) return list(field, "ranks", natural);
  constexpr std::int64_t kMostRanks = 1 << 24;
  const std::int64_t first = natural(member(field, "first"), "first");
  const std::int64_t step = natural(member(field, "step"), "step");
  const std::int64_t count = natural(member(field, "count"), "count");
  if (step == 0 || first + ((count - 1) * step) >= kMostRanks) refuse("ranks", "is out of range");
  std::vector<int> ranks;
  for (std::int64_t at = 0; at < count; ++at)
    ranks.push_back(static_cast<int>(first + (at * step)));
  return ranks;
}

}  // namespace

Group read_group(const Json& object) {
  Group group{.name = text(member(object, "name"), "name")};
  group.ranks = read_ranks(member(object, "ranks"));
  if (group.ranks.empty()) {
    refuse("ranks", "is empty");
  }
  if (const Json* key = find(object, "key")) {
    group.key = text(*key, "key");
    group.connected = boolean(member(object, "connected"), "connected");
  }
  if (const Json* label = find(object, "label")) group.label = text(*label, "label");
  return group;
}

Mesh read_mesh(const Json& object, const Trace& trace) {
  Mesh mesh{.device = text(member(object, "device"), "device")};
  mesh.names = list(member(object, "names"), "names", text);
  mesh.shape = list(member(object, "shape"), "shape", natural);
  mesh.coordinate = list(member(object, "coordinate"), "coordinate", natural);
  for (const Json& group : array(member(object, "groups"), "groups")) {
    mesh.groups.push_back(id(group, "groups", trace.groups.size()));
  }
  const std::size_t axes = mesh.shape.size();
  if (mesh.names.size() != axes || mesh.groups.size() != mesh.coordinate.size() ||
      (!mesh.groups.empty() && mesh.groups.size() != axes)) {
    refuse("mesh", "must have one name, coordinate and group for each axis");
  }
  std::int64_t ranks = 1;
  for (std::size_t axis = 0; axis < axes; ++axis) {
    ranks *= mesh.shape[axis];
    if (ranks == 0 || ranks > kMaxInt) {
      refuse("shape", "has no ranks, or too many");
    }
    if (!mesh.coordinate.empty() && mesh.coordinate[axis] >= mesh.shape[axis]) {
      refuse("coordinate", "is outside the mesh");
    }
  }
  return mesh;
}

TensorType read_type(const Json& object, const Trace& trace) {
  TensorType type{.dtype = text(member(object, "dtype"), "dtype")};
  type.item_bytes = natural(member(object, "item_bytes"), "item_bytes");
  type.shape = list(member(object, "shape"), "shape", amount);
  type.strides = list(member(object, "strides"), "strides", amount);
  if (const Json* symbols = find(object, "symbols")) {
    type.symbols = list(*symbols, "symbols", text);
  }
  if (type.strides.size() != type.shape.size() ||
      (!type.symbols.empty() && type.symbols.size() != type.shape.size())) {
    refuse("type", "must have one stride and symbol for each dimension");
  }
  std::int64_t bytes = std::max(1, type.item_bytes);
  for (const std::int64_t size : type.shape) {
    if (size > kMaxAmount / bytes) {
      refuse("shape", "is too large");
    }
    bytes *= std::max<std::int64_t>(1, size);
  }
  if (const Json* mesh = find(object, "mesh")) {
    type.mesh = optional_id(*mesh, "mesh", trace.meshes.size());
  }
  if (type.is_dtensor()) {
    for (const Json& placement : array(member(object, "placements"), "placements")) {
      type.placements.push_back(read_placement(placement, type));
    }
    if (type.placements.size() != trace.meshes[type.mesh].shape.size()) {
      refuse("placements", "must have one entry for each axis of the mesh");
    }
  }
  return type;
}

Call read_call(const Json& object, const Trace& trace) {
  Call call{.name = text(member(object, "name"), "name")};
  call.kind = choice<Call::Kind>(member(object, "kind"), "kind", kCallKindNames);
  const Json& names = array(member(object, "names"), "names");
  for (const Json& field : array(member(object, "args"), "args")) {
    const std::size_t position = call.arguments.size();
    call.arguments.push_back(read_argument(field, trace, 0));
    if (position < names.size()) {
      call.arguments.back().name = text(names[position], "names");
    }
  }
  const Json& keywords = member(object, "kwargs");
  if (!keywords.is_object()) {
    refuse("kwargs", "must be an object");
  }
  for (const auto& [name, field] : keywords.items()) {
    call.arguments.push_back(read_argument(field, trace, 0));
    call.arguments.back().name = name;
    call.arguments.back().keyword = true;
  }
  call.writes = list(member(object, "writes"), "writes", natural);
  std::ranges::sort(call.writes);  // A foreach op has thousands, so rules search them.
  if (const Json* collective = find(object, "collective")) {
    call.collective = read_collective(*collective, trace);
  }
  if (call.collective.has_value() != (call.kind == Call::Kind::kCollective)) {
    refuse("collective", "must be given for a call of that kind, and for no other");
  }
  return call;
}

Role read_role(const Json& object, const Trace& trace) {
  return {.value = id(member(object, "value"), "value", trace.values.size()),
          .kind = choice<Role::Kind>(member(object, "kind"), "kind", kRoleNames),
          .name = text(member(object, "name"), "name"),
          .module = optional_id(member(object, "module"), "module", trace.modules.size()),
          .before = static_cast<Id>(trace.ops.size())};
}

Fact read_fact(const Json& object, const Trace& trace) {
  Fact fact{.kind = text(member(object, "kind"), "kind"),
            .before = static_cast<Id>(trace.ops.size())};
  for (const auto& [key, field] : object.items()) {
    if (key == "kind" || field.is_null()) {
      continue;
    }
    if (key == "frame") {
      fact.frame = optional_id(field, key, trace.frames.size());
    } else if (key == "op") {
      fact.op = optional_id(field, key, trace.ops.size());
    } else if (field.is_boolean()) {
      fact.fields.emplace(key, field.get<bool>());
    } else if (field.is_number()) {
      fact.fields.emplace(key, field.get<double>());
    } else if (field.is_string()) {
      fact.fields.emplace(key, field.get<std::string>());
    } else {
      fact.fields.emplace(key, list(field, key, text));
    }
  }
  return fact;
}

}  // namespace shardlens::record_fields
