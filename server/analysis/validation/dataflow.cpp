#include "server/analysis/validation/dataflow.h"

#include <algorithm>
#include <filesystem>
#include <limits>
#include <numeric>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/validation/operators.h"
#include "server/trace/spellings.h"

namespace shardlens::validation {
namespace {

constexpr double kHalfEpsilon = 0x1p-10;  // TF32 has as many digits.
constexpr double kBFloatEpsilon = 0x1p-7;

Id local_of(const Trace& trace, Id value) {
  return trace.values.at(value).local == kNone ? value : trace.values[value].local;
}

/// Types of 8 bits and fewer count as bf16: their kernels compute in something finer.
double epsilon_of(const TensorType& type) {
  if (type.dtype == "f64") return std::numeric_limits<double>::epsilon();
  if (type.dtype == "f32") return std::numeric_limits<float>::epsilon();
  if (type.dtype == "f16") return kHalfEpsilon;
  return type.dtype == "bf16" || type.dtype.starts_with('f') ? kBFloatEpsilon : 0;
}

Id last_below(const std::map<Id, std::vector<Id>>& histories, Id key, Id limit) {
  const auto history = histories.find(key);
  if (history == histories.end()) return kNone;
  const auto next = std::ranges::lower_bound(history->second, limit);
  return next == history->second.begin() ? kNone : *std::prev(next);
}

}  // namespace

std::string Place::line() const {
  if (frame == kNone) return "library code";
  const Location location = trace->location_of_frame(frame);
  return fmt::format("{}:{}", std::filesystem::path(location.file).filename().string(),
                     location.range.begin.line);
}

bool Node::is_random() const { return call != nullptr && !on_dtensors && draws(*call); }

bool Node::has_arguments_of(const Node& other) const {
  if (call == nullptr || other.call == nullptr) return call == other.call && choice == other.choice;
  return same_arguments(*call, *other.call);
}

Dataflow::Dataflow(Recording recording) : recording_(std::move(recording)) {
  const Trace& trace = *recording_.trace;
  read_shardings();
  std::map<Window, Id> known;
  for (const Value& value : trace.values) {
    const Value& local = value.local == kNone ? value : trace.values[value.local];
    const Window window{local.storage, local.type, local.offset};
    windows_.push_back(known.try_emplace(window, static_cast<Id>(known.size())).first->second);
  }
  for (const Digest& digest : trace.digests) {
    digests_[{digest.value, digest.before}] = digest.hash;
    constant_digests_.try_emplace(trace.values[digest.value].storage, digest.hash);
  }
  frame_keys_ = stack_keys_ = {""};
  for (const Frame& frame : trace.frames) {
    const auto [file, range] = trace.location_of_range(frame.range);
    frame_keys_.push_back(fmt::format("{}:{}:{}-{}:{} {}\n", file, range.begin.line,
                                      range.begin.column, range.end.line, range.end.column,
                                      frame.function));
    stack_keys_.push_back(stack_key(frame.caller) + frame_keys_.back());
  }
  for (Id op = recording_.ops.first; op < recording_.ops.end; op = trace.ops.at(op).end) add(op);
  find_unscaled_gradients();
}

Moment Dataflow::before_scaling(Moment moment, bool by_clipping) const {
  const auto is_wide = [this](Id node) {
    return nodes_[node].outputs.size() != 1 || nodes_[node].outputs[0].local->elements() != 1;
  };
  const auto has = [this](Id node, Trait trait) {
    return nodes_[node].call != nullptr && has_trait(*nodes_[node].call, trait);
  };
  const auto scales = [&](Id node) {
    return (has(node, Trait::kMultiplies) || has(node, Trait::kDivides)) &&
           !nodes_[node].call->writes.empty() && context(node).agent.empty() &&
           (!by_clipping ||
            std::ranges::any_of(ancestors(nodes_[node].parents, is_wide),
                                [&](Id from) { return has(from, Trait::kClamps); }));
  };
  // Several gradients may lie in one storage, and each be scaled by an op of its own.
  const Id storage = piece(moment).storage;
  for (Id writer = last_below(writers_, storage, nodes_before(moment.before));
       writer != kNone && scales(writer); writer = last_below(writers_, storage, writer)) {
    moment.before = nodes_[writer].op;
  }
  return moment;
}

void Dataflow::find_unscaled_gradients() {
  for (Parameter& parameter : recording_.parameters) {
    for (Update& update : parameter.updates) {
      if (!update.gradient) continue;
      const Moment unclipped = before_scaling(*update.gradient, true);
      if (unclipped.before != update.gradient->before) update.unclipped = unclipped;
    }
  }
  // In a pipeline, FSDP reduces only after the last backward pass.
  for (TopLevelModule& module : recording_.modules) {
    for (const auto& [name, gradient] : module.final_gradients) {
      if (find_named(module.gradients, name) == nullptr) {
        module.gradients.emplace_back(name, before_scaling(gradient, false));
      }
    }
  }
}

void Dataflow::read_shardings() {
  for (Id id = 0; std::cmp_less(id, trace().types.size()); ++id) {
    const TensorType& type = trace().types[id];
    if (!type.is_dtensor() || trace().meshes[type.mesh].coordinate.empty()) continue;
    const Mesh& mesh = trace().meshes[type.mesh];
    Sharding sharding{recording_.mesh_ranks.at(type.mesh), mesh.names, {}, type.shape};
    for (std::size_t index = 0; index < type.placements.size(); ++index) {
      const Placement& placement = type.placements[index];
      Axis axis{placement.kind, mesh.shape[index], placement.dim, placement.split_factor,
                placement.reduce};
      if (const auto order = recording_.norm_orders.find(placement.text);
          order != recording_.norm_orders.end()) {
        const bool adds_up = order->second == 0 || order->second == 1;
        axis.reduce = adds_up ? "sum" : "norm";
        axis.order = order->second;
      }
      sharding.axes.push_back(std::move(axis));
    }
    shardings_.emplace(id, std::move(sharding));
  }
}

void Dataflow::add(Id op) {
  const Op& ran = trace().ops[op];
  const Call& call = trace().calls[ran.call];
  if (ran.failed || call.kind == Call::Kind::kWait || has_trait(call, Trait::kNoEffect)) return;
  const auto is_real = [this](Id value) { return holds_numbers(value); };
  const std::span<const Id> operands = trace().inputs(ran);
  if (ran.compound && !std::ranges::all_of(operands, is_real)) return;

  Node node{.op = op, .call = &call, .name = call.name, .on_dtensors = ran.compound};
  std::vector<Id> inputs(operands.begin(), operands.end());
  if (call.collective) {
    node.name = kCollectiveNames.at(static_cast<std::size_t>(call.collective->kind));
    inputs.clear();
    for (const int position : call.collective->sends) inputs.push_back(operands[position]);
  }
  std::erase_if(inputs, std::not_fn(is_real));
  for (const Id value : inputs) add_choice(op, value);
  for (const Id value : inputs) {
    node.inputs.push_back(window_of(value));
    std::ranges::copy(origins(value, size()), std::back_inserter(node.parents));
    if (const Id storage = trace().values[value].storage; !writers_.contains(storage)) {
      node.digest += constant_digests_[storage];
    }
  }

  std::vector<Id> written;
  for (const int position : call.writes) written.push_back(operands[position]);
  if (call.kind == Call::Kind::kView) written.clear();
  std::erase_if(written, std::not_fn(is_real));
  std::vector<Id> outputs(trace().outputs(ran).begin(), trace().outputs(ran).end());
  outputs.insert(outputs.end(), written.begin(), written.end());
  std::set<Id> listed;
  for (const Id value : outputs) {
    if (!is_real(value) || !listed.insert(value).second) continue;
    node.outputs.push_back(piece({value, ran.end}));
    if (node.is_random()) node.digest += digests_[{value, op}];
  }
  if (!ran.compound && has_trait(call, Trait::kListOfViews)) {
    for (int position = 0; const Piece& view : node.outputs) choices_[view.window] = position++;
  }
  append(std::move(node), written);
}

void Dataflow::add_choice(Id op, Id value) {
  const auto choice = choices_.extract(window_of(value));
  if (!choice) return;
  const Id local = local_of(trace(), value);
  append({.op = op,
          .choice = choice.mapped(),
          .name = "pick",
          .inputs = {choice.key()},
          .parents = origins(value, size()),
          .outputs = {piece({local, op})}},
         {});
}

void Dataflow::append(Node node, const std::vector<Id>& written) {
  const Id id = size();
  std::ranges::sort(node.parents);
  node.parents.erase(std::ranges::unique(node.parents).begin(), node.parents.end());
  node.parallelizing = std::ranges::any_of(recording_.parallelizing, [&](OpRange ops) {
    return ops.first <= node.op && node.op < ops.end;
  });
  for (Piece& output : node.outputs) {
    output.origins = {id};
    producers_[output.window].push_back(id);
    writers_.try_emplace(output.storage, std::vector{id});
  }
  for (const Id value : written) writers_[trace().values[value].storage].push_back(id);
  nodes_.push_back(std::move(node));
}

Id Dataflow::window_of(Id value) const { return windows_.at(value); }

Id Dataflow::nodes_before(Id before) const {
  const auto end_of = [this](const Node& node) { return trace().ops[node.op].end; };
  return static_cast<Id>(std::ranges::upper_bound(nodes_, before, {}, end_of) - nodes_.begin());
}

std::vector<Id> Dataflow::origins(Id value, Id node_count) const {
  const Id producer = last_below(producers_, window_of(value), node_count);
  const Id writer = last_below(writers_, trace().values[value].storage, node_count);
  std::vector<Id> found;
  if (producer != kNone) found.push_back(producer);
  if (writer > producer) found.push_back(writer);
  return found;
}

std::vector<Id> Dataflow::nodes_in(OpRange ops) const {
  std::vector<Id> found(nodes_before(ops.end) - nodes_before(ops.first));
  std::iota(found.begin(), found.end(), nodes_before(ops.first));
  return found;
}

std::set<Id> Dataflow::ancestors(std::vector<Id> origins,
                                 const std::function<bool(Id)>& stop) const {
  std::vector<bool> seen(nodes_.size());
  std::set<Id> found;
  while (!origins.empty()) {
    const Id node = origins.back();
    origins.pop_back();
    if (seen.at(node)) continue;
    seen[node] = true;
    if (stop && stop(node)) continue;
    found.insert(node);
    origins.insert(origins.end(), nodes_[node].parents.begin(), nodes_[node].parents.end());
  }
  return found;
}

bool Dataflow::holds_numbers(Id value) const {
  const TensorType& type = trace().type_of(value);
  const bool off_mesh = type.is_dtensor() && trace().meshes[type.mesh].coordinate.empty();
  return !trace().values[value].meta && !off_mesh;
}

Piece Dataflow::piece(Moment moment) const {
  const Id local = local_of(trace(), moment.value);
  const auto mask = recording_.masks.find(moment.value);
  const auto sharding = shardings_.find(trace().values[moment.value].type);
  return {.probe = {recording_.program, moment.before, local,
                    mask == recording_.masks.end() ? kNone : mask->second},
          .storage = trace().values[local].storage,
          .window = window_of(local),
          .local = &trace().type_of(local),
          .sharding = sharding == shardings_.end() ? nullptr : &sharding->second,
          .origins = origins(local, nodes_before(moment.before))};
}

const Context& Dataflow::context(Id node) const {
  return trace().contexts[trace().ops[nodes_.at(node).op].context];
}

Place Dataflow::place(Id node) const {
  return place_of_context(trace().ops[nodes_.at(node).op].context);
}

Place Dataflow::place_of_context(Id context) const {
  const Context& found = trace().contexts.at(context);
  return {&trace(), found.frame, found.module, found.phase};
}

const std::string& Dataflow::frame_key(Id frame) const { return frame_keys_.at(frame + 1); }
const std::string& Dataflow::stack_key(Id frame) const { return stack_keys_.at(frame + 1); }

int Dataflow::depth(Id frame) const {
  int count = 0;
  for (; frame != kNone; frame = trace().frames[frame].caller) ++count;
  return count;
}

double gpu_epsilon(const Recording& recording, const Call& call) {
  if (!recording.on_gpu) return 0;
  const bool is_coarse = has_trait(call, Trait::kConvolution) ||
                         (recording.allows_tf32 && has_trait(call, Trait::kMatrixProduct));
  return is_coarse ? kHalfEpsilon : 0;
}

Precision precision_of(const Recording& recording, OpRange ops) {
  const Trace& trace = *recording.trace;
  Precision precision;
  for (Id op = ops.first; op < ops.end; op = trace.ops.at(op).end) {
    const Op& ran = trace.ops.at(op);
    precision.epsilon = std::max(precision.epsilon, gpu_epsilon(recording, trace.calls[ran.call]));
    for (const std::span<const Id> values : {trace.inputs(ran), trace.outputs(ran)}) {
      for (const Id value : values) {
        if (trace.values[value].meta) continue;
        const TensorType& type = trace.type_of(local_of(trace, value));
        precision.epsilon = std::max(precision.epsilon, epsilon_of(type));
        precision.terms = std::max(precision.terms, type.elements());
      }
    }
  }
  return precision;
}

Precision precision_of(const Ranks& ranks) {
  Precision coarsest;
  for (const Dataflow& rank : ranks) {
    const Precision own = precision_of(rank.recording(), rank.recording().ops);
    coarsest = {std::max(coarsest.epsilon, own.epsilon), std::max(coarsest.terms, own.terms)};
  }
  return coarsest;
}

}  // namespace shardlens::validation
