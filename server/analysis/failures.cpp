#include "server/analysis/failures.h"

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <initializer_list>
#include <set>
#include <string_view>
#include <utility>

#include <fmt/format.h>

#include "server/analysis/variance/operators.h"
#include "server/analysis/wording.h"

namespace shardlens {
namespace {

bool says(const Failure& failure, std::initializer_list<std::string_view> phrases) {
  const std::string message = failure.fact->text("message");
  return std::ranges::any_of(
      phrases, [&](std::string_view phrase) { return message.find(phrase) != std::string::npos; });
}

/// The integers between `open` and the next `close` in the exception's message.
std::vector<std::int64_t> numbers_after(const Failure& failure, std::string_view open, char close) {
  const std::string message = failure.fact->text("message");
  std::vector<std::int64_t> numbers;
  const std::size_t start = message.find(open);
  if (start == std::string::npos) {
    return numbers;
  }
  const char* end =
      message.data() + std::min(message.find(close, start + open.size()), message.size());
  for (const char* next = message.data() + start + open.size(); next < end; ++next) {
    std::int64_t number = 0;
    if (const auto parsed = std::from_chars(next, end, number); parsed.ec == std::errc()) {
      numbers.push_back(number);
      next = parsed.ptr - 1;
    }
  }
  return numbers;
}

bool meshes_differ(const Failure& failure) {
  std::set<std::pair<std::vector<std::string>, std::vector<Id>>> meshes;
  for (const Id operand : failure.operands()) {
    if (const TensorType& type = failure.trace->type_of(operand); type.is_dtensor()) {
      meshes.emplace(failure.trace->meshes[type.mesh].names,
                     failure.trace->meshes[type.mesh].groups);
    }
  }
  return meshes.size() > 1;
}

/// Whether a view of `elements` can have these sizes.
bool fits(const std::vector<std::int64_t>& sizes, std::int64_t elements) {
  double product = 1;
  for (const std::int64_t size : sizes) {
    product *= size == -1 ? 1 : static_cast<double>(size);
  }
  if (product <= 0 || product > static_cast<double>(elements)) {
    return false;
  }
  const auto given = static_cast<std::int64_t>(product);
  return std::ranges::count(sizes, -1) > 0 ? elements % given == 0 : elements == given;
}

/// The plain tensor whose view failed, if the view suits the whole of which it is a shard. Torch
/// refuses `reshape` and `unflatten` before any op runs, so only its message tells the sizes.
const LocalShard* shard_behind(const Failure& failure, const Evidence& evidence) {
  const std::vector<std::int64_t> sizes = requested_sizes(failure);
  const auto whole = numbers_after(failure, "is invalid for input of size ", '\n');
  const auto one_dim = numbers_after(failure, "multiply up to the size of dim ", ')');
  if (sizes.empty() || (whole.empty() && one_dim.size() != 2)) {
    return nullptr;
  }
  const std::vector<Id> operands = failure.operands();
  for (const LocalShard& shard : evidence.variance().last_shards) {
    if (shard.trace != failure.trace || (!operands.empty() && operands[0] != shard.value)) {
      continue;
    }
    const TensorType& type = failure.trace->type_of(shard.value);
    const std::int64_t local = whole.empty() ? type.shape[shard.dim] : type.elements();
    const auto ranks = std::ssize(shard.axis.ranks);
    // The sizes are the whole's, or one of them is this rank's share of a count, rounded.
    bool suits = fits(sizes, local * ranks);
    for (std::size_t index = 0; index < sizes.size(); ++index) {
      std::vector<std::int64_t> others = sizes;
      others[index] = -1;
      const bool share = sizes[index] >= 0 && std::ranges::count(sizes, -1) == 0;
      suits = suits || (share && fits(others, local * ranks) && !fits(others, local));
    }
    if (local == (whole.empty() ? one_dim[1] : whole[0]) && suits) {
      return &shard;
    }
  }
  return nullptr;
}

bool is_bad_dtensor_view(const Failure& failure) {
  const std::vector<Id> operands = failure.operands();
  if (operands.empty()) {
    return false;
  }
  const Trace& trace = *failure.trace;
  const TensorType& type = trace.type_of(operands[0]);
  const Call& call = trace.calls[trace.ops[failure.fact->op].call];
  const std::vector<std::int64_t> sizes = requested_sizes(failure);
  const bool sharded =
      std::ranges::count(type.placements, Placement::Kind::kShard, &Placement::kind) > 0;
  return sharded && variance::classify(call).family == variance::Family::kReshape &&
         !says(failure, {"view size is not compatible"}) &&
         (sizes.empty() || fits(sizes, type.elements()));
}

/// DTensor works an op's placements out on fake tensors, which cannot tell such a result's size.
bool sizes_need_values(const Failure& failure) {
  const std::string cause = failure.fact->text("cause");
  return says(failure, {"Sharding propagation failed"}) &&
         (cause == "DynamicOutputShapeException" || cause == "DataDependentOutputException");
}

void classify(Failure& failure, const Evidence& evidence) {
  using Kind = Failure::Kind;
  if (says(failure, {"got mixed torch.Tensor and DTensor"})) {
    failure.kind = Kind::kMixedTensor;
  } else if (says(failure, {"does not have a sharding strategy"}) || sizes_need_values(failure)) {
    failure.kind = Kind::kNoShardingRule;
  } else if (meshes_differ(failure) ||
             says(failure, {"have the same mesh", "cross-mesh", "Cross device mesh",
                            "with a different device mesh", "with different device mesh"})) {
    failure.kind = Kind::kMeshMismatch;
  } else if (is_bad_dtensor_view(failure)) {
    failure.kind = Kind::kBadView;
  } else if (failure.fact->flag("after_made_up")) {
    failure.kind = Kind::kArtefact;
  } else if (failure.shard = shard_behind(failure, evidence); failure.shard != nullptr) {
    failure.kind = Kind::kBadView;
  } else if (failure.fact->flag("after_shortcut") &&
             !says(failure, {"Sharding propagation failed"})) {
    failure.kind = Kind::kArtefact;
  }
}

}  // namespace

std::vector<Id> Failure::operands() const {
  if (fact->op == kNone) {
    return {};
  }
  const auto inputs = trace->inputs(trace->ops[fact->op]);
  return {inputs.begin(), inputs.end()};
}

std::string Failure::operation() const {
  return fact->op == kNone
             ? "an operator"
             : fmt::format("`{}`", operator_name(trace->calls[trace->ops[fact->op].call]));
}

void Failure::describe_operands(Diagnostic& diagnostic, const Sources& sources) const {
  constexpr std::size_t kShown = 3;
  const std::vector<Id> values = operands();
  for (std::size_t index = 0; index < std::min(values.size(), kShown); ++index) {
    const std::string fallback = fmt::format("operand {} of {}", index + 1, operation());
    diagnostic.notes.push_back(describe(*trace, sources, values[index], fallback));
    relate(diagnostic, origin_of(*trace, values[index]),
           name_of(*trace, sources, values[index], fallback) + " is made here");
  }
}

Diagnostic Failure::diagnose(std::string message) const {
  Diagnostic diagnostic{.severity = Severity::kError,
                        .message = std::move(message),
                        .location = trace->location_of_frame(fact->frame),
                        .ranks = ranks};
  // An exception in backward shows at `backward()`, but the op knows its forward expression.
  if (fact->op != kNone &&
      trace->contexts[trace->ops[fact->op].context].phase == Phase::kBackward) {
    const Location forward = trace->location_of(trace->ops[fact->op]);
    if (!forward.file.empty() && forward != diagnostic.location) {
      diagnostic.notes.emplace_back("it happens in the backward pass of this expression");
      relate(diagnostic, std::exchange(diagnostic.location, forward),
             "the backward pass starts here");
    }
  }
  relate_callers(diagnostic, *trace, fact->frame);
  return diagnostic;
}

std::vector<Failure> classify_failures(const Evidence& evidence) {
  std::vector<Failure> failures;
  for (const Trace* trace : evidence.ranks()) {
    const auto fact = std::ranges::find(trace->facts, "exception", &Fact::kind);
    if (fact == trace->facts.end()) {
      continue;
    }
    const auto alike = std::ranges::find_if(failures, [&](const Failure& other) {
      return other.fact->text("type") == fact->text("type") &&
             other.trace->location_of_frame(other.fact->frame) ==
                 trace->location_of_frame(fact->frame);
    });
    if (alike != failures.end()) {
      alike->ranks.push_back(trace->rank);
    } else {
      failures.push_back({.trace = trace, .fact = &*fact, .ranks = {trace->rank}});
      classify(failures.back(), evidence);
    }
  }
  for (Failure& failure : failures) {
    if (failure.ranks.size() == evidence.ranks().size()) {
      failure.ranks.clear();
    }
  }
  return failures;
}

void note_library_frame(Diagnostic& diagnostic, const Fact& ending) {
  if (const std::string place = ending.text("raised_at"); !place.empty()) {
    diagnostic.notes.push_back(
        fmt::format("raised in `{}`, at {}", ending.text("raised_in"), place));
  }
}

std::string last_words(const Capture& capture) {
  std::string_view output = capture.output;
  output = output.substr(0, output.find_last_not_of(" \t\r\n") + 1);
  output.remove_prefix(output.rfind('\n') + 1);
  return output.empty() ? "" : fmt::format(", after printing: {}", first_line(output));
}

std::vector<std::int64_t> requested_sizes(const Failure& failure) {
  std::vector<std::int64_t> sizes;
  if (failure.fact->op != kNone) {
    const Call& call = failure.trace->calls[failure.trace->ops[failure.fact->op].call];
    if (const Argument* size = variance::find_argument(call, "size")) {
      for (const Argument& item : size->items) {
        sizes.push_back(item.integer);
      }
    }
  }
  for (const std::string_view opening : {"shape '[", "Provided sizes ["}) {
    if (sizes.empty()) {
      sizes = numbers_after(failure, opening, ']');
    }
  }
  return sizes;
}

}  // namespace shardlens
