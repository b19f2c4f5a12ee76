#include "server/workspace/trace_codec.h"

#include <concepts>
#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <stdexcept>
#include <type_traits>
#include <variant>
#include <vector>

namespace shardlens {

namespace {

template <typename T, typename Plain>
concept Is = std::same_as<std::remove_const_t<T>, Plain>;
template <typename T>
concept Flat = std::is_trivially_copyable_v<T>;

// The structs that are not flat. A binding stops compiling when its struct gains a member.
void members(auto& visit, Is<Input> auto& whole) {
  auto& [kind, path, stamp] = whole;
  visit(kind, path, stamp);
}
void members(auto& visit, Is<SourceFile> auto& whole) {
  auto& [path, text] = whole;
  visit(path, text);
}
void members(auto& visit, Is<Frame> auto& whole) {
  auto& [range, function, caller] = whole;
  visit(range, function, caller);
}
void members(auto& visit, Is<Module> auto& whole) {
  auto& [path, class_name, parent, forward] = whole;
  visit(path, class_name, parent, forward);
}
void members(auto& visit, Is<Region> auto& whole) {
  auto& [name, kind, parent] = whole;
  visit(name, kind, parent);
}
void members(auto& visit, Is<Context> auto& whole) {
  auto& [frame, module, region, phase, step, agent, recompute, stream] = whole;
  visit(frame, module, region, phase, step, agent, recompute, stream);
}
void members(auto& visit, Is<Group> auto& whole) {
  auto& [name, ranks, key, connected, label] = whole;
  visit(name, ranks, key, connected, label);
}
void members(auto& visit, Is<Mesh> auto& whole) {
  auto& [device, names, shape, coordinate, groups] = whole;
  visit(device, names, shape, coordinate, groups);
}
void members(auto& visit, Is<Placement> auto& whole) {
  auto& [kind, dim, split_factor, reduce, text] = whole;
  visit(kind, dim, split_factor, reduce, text);
}
void members(auto& visit, Is<TensorType> auto& whole) {
  auto& [dtype, item_bytes, shape, strides, symbols, mesh, placements] = whole;
  visit(dtype, item_bytes, shape, strides, symbols, mesh, placements);
}
void members(auto& visit, Is<Argument> auto& whole) {
  auto& [kind, name, keyword, integer, real, text, items] = whole;
  visit(kind, name, keyword, integer, real, text, items);
}
void members(auto& visit, Is<Collective> auto& whole) {
  auto& [kind, group, bytes, dtype, reduce, peer, sends, nccl, tag, sent, received] = whole;
  visit(kind, group, bytes, dtype, reduce, peer, sends, nccl, tag, sent, received);
}
void members(auto& visit, Is<Call> auto& whole) {
  auto& [name, kind, arguments, writes, collective] = whole;
  visit(name, kind, arguments, writes, collective);
}
void members(auto& visit, Is<Sighting> auto& whole) {
  auto& [range, context, subject, id, label, before] = whole;
  visit(range, context, subject, id, label, before);
}
void members(auto& visit, Is<Role> auto& whole) {
  auto& [value, kind, name, module, before] = whole;
  visit(value, kind, name, module, before);
}
void members(auto& visit, Is<Digest> auto& whole) {
  auto& [value, hash, of_random_state, before] = whole;
  visit(value, hash, of_random_state, before);
}
void members(auto& visit, Is<Fact> auto& whole) {
  auto& [kind, frame, op, before, fields] = whole;
  visit(kind, frame, op, before, fields);
}
void members(auto& visit, Is<Trace> auto& whole) {
  auto& [rank, world_size, torch_version, files, ranges, frames, modules, regions, contexts, groups,
         meshes, types, calls, storages, storage_changes, values, ops, operands, waits, batches,
         sightings, gradients, roles, digests, facts, ending] = whole;
  visit(rank, world_size, torch_version, files, ranges, frames, modules, regions, contexts, groups,
        meshes, types, calls, storages, storage_changes, values, ops, operands, waits, batches,
        sightings, gradients, roles, digests, facts, ending);
}

class Writer {
 public:
  void operator()(const auto&... values) { (write(values), ...); }

  std::string bytes;

 private:
  template <typename T>
  void write(const T& value) {
    if constexpr (Flat<T>) {
      bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else {
      members(*this, value);
    }
  }
  void write(const std::string& text) {
    write(text.size());
    bytes += text;
  }
  template <typename T>
  void write(const std::vector<T>& items) {
    write(items.size());
    if constexpr (Flat<T>) {
      bytes.append(reinterpret_cast<const char*>(items.data()), items.size() * sizeof(T));
    } else {
      for (const T& item : items) write(item);
    }
  }
  void write(const std::optional<Collective>& collective) {
    write(collective.has_value());
    if (collective) write(*collective);
  }
  void write(const decltype(Fact::fields)& fields) {
    write(fields.size());
    for (const auto& [name, field] : fields) {
      (*this)(name, field.index());
      std::visit(*this, field);
    }
  }
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  void operator()(auto&... values) { (read(values), ...); }

 private:
  std::string_view take(std::size_t size) {
    const std::string_view part = rest_.substr(0, size);
    rest_ = rest_.substr(size);
    return part;
  }
  /// Each item takes a byte or more, so a wrong count cannot ask for much memory.
  std::size_t count() {
    std::size_t size = 0;
    read(size);
    if (size > rest_.size()) throw std::out_of_range("the encoded trace is cut short");
    return size;
  }

  template <typename T>
  void read(T& value) {
    if constexpr (Flat<T>) {
      std::memcpy(&value, take(sizeof value).data(), sizeof value);
    } else {
      members(*this, value);
    }
  }
  void read(std::string& text) { text = take(count()); }
  template <typename T>
  void read(std::vector<T>& items) {
    items.resize(count());
    if constexpr (Flat<T>) {
      const std::string_view part = take(items.size() * sizeof(T));
      if (!part.empty()) std::memcpy(items.data(), part.data(), part.size());
    } else {
      for (T& item : items) read(item);
    }
  }
  void read(std::optional<Collective>& collective) {
    bool present = false;
    read(present);
    if (present) read(collective.emplace());
  }
  void read(decltype(Fact::fields)& fields) {
    static_assert(std::variant_size_v<Fact::Field> == 4);
    for (std::size_t left = count(); left > 0; --left) {
      std::string name;
      std::size_t index = 0;
      (*this)(name, index);
      Fact::Field& field = fields[name];
      if (index == 1) field.emplace<1>();
      if (index == 2) field.emplace<2>();
      if (index == 3) field.emplace<3>();
      std::visit(*this, field);
    }
  }

  std::string_view rest_;
};

std::string encode(const auto& value) {
  Writer writer;
  writer(value);
  return std::move(writer.bytes);
}

template <typename T>
T decode(std::string_view bytes) {
  T value;
  Reader{bytes}(value);
  return value;
}

}  // namespace

std::string encode_trace(const Trace& trace) { return encode(trace); }
Trace decode_trace(std::string_view bytes) { return decode<Trace>(bytes); }

std::string encode_inputs(const Inputs& inputs) { return encode(inputs); }
Inputs decode_inputs(std::string_view bytes) { return decode<Inputs>(bytes); }

}  // namespace shardlens
