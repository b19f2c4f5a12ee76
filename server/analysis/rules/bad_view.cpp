#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "server/analysis/failures.h"
#include "server/analysis/rules/rules.h"
#include "server/analysis/variance/explanation.h"
#include "server/analysis/wording.h"
#include "server/trace/notation.h"

namespace shardlens::rules {
namespace {

/// A sharded dimension, and the view that is to be taken of its tensor.
struct Split {
  std::vector<std::int64_t> shape;  ///< Of the whole tensor.
  int dim = 0;
  std::string axis;
  std::int64_t ranks = 1;
  std::vector<std::int64_t> sizes;
};

/// The size that the view gives the outermost part of the sharded dimension; 0 if it has none.
std::int64_t count_items(const Split& split) {
  std::int64_t before = 1;
  std::int64_t rest = 1;
  for (int dim = 0; dim < std::ssize(split.shape); ++dim) {
    (dim < split.dim ? before : rest) *= split.shape[dim];
  }
  std::size_t first = 0;
  std::int64_t passed = 1;
  for (; first < split.sizes.size() && passed < before && split.sizes[first] > 0; ++first) {
    passed *= split.sizes[first];
  }
  // Leading sizes of 1 belong to the dimensions before, as far as those have them.
  while (first < static_cast<std::size_t>(split.dim) && first + 1 < split.sizes.size() &&
         split.sizes[first] <= 1) {
    ++first;
  }
  for (std::size_t index = first + 1; index < split.sizes.size(); ++index) {
    if (split.sizes[index] == -1) {
      return split.sizes[first];
    }
    if (split.sizes[index] <= 0 || rest % split.sizes[index] != 0) {
      return 0;
    }
    rest /= split.sizes[index];
  }
  return first + 1 < split.sizes.size() ? rest : 0;
}

/// "KV head" or "head" when the statement speaks of them.
std::string item_noun(const Sources& sources, const Location& location) {
  const std::string code(sources.node(location).text());
  const std::string target = sources.assigned_name(location);
  if (code.find("head") == std::string::npos) {
    return "group";
  }
  const bool shared =
      code.find("kv") != std::string::npos ||
      std::set<std::string>{"k", "v", "xk", "xv", "key", "value", "keys", "values"}.contains(
          target);
  return shared ? "KV head" : "head";
}

std::optional<Split> split_of(const Failure& failure) {
  const Trace& trace = *failure.trace;
  Split split{.sizes = requested_sizes(failure)};
  if (const LocalShard* shard = failure.shard) {
    split.shape = trace.type_of(shard->value).shape;
    split.dim = shard->dim;
    split.axis = spell_group(shard->axis);
    split.ranks = std::ssize(shard->axis.ranks);
    split.shape[split.dim] *= split.ranks;
    if (failure.fact->text("message").find("Provided sizes") != std::string::npos) {
      split.shape = {split.shape[split.dim]};
      split.dim = 0;
    }
    return split;
  }
  const TensorType& type = trace.type_of(failure.operands().front());
  split.shape = type.shape;
  for (std::size_t axis = 0; axis < type.placements.size(); ++axis) {
    split.dim = type.placements[axis].dim;
    split.axis = trace.meshes[type.mesh].names[axis];
    split.ranks = trace.meshes[type.mesh].shape[axis];
    if (type.placements[axis].kind == Placement::Kind::kShard &&
        count_items(split) % split.ranks != 0) {
      return split;
    }
  }
  return std::nullopt;
}

Diagnostic retell_bad_view(const Failure& failure, const Sources& sources) {
  Diagnostic diagnostic = failure.diagnose("this view does not fit the way the tensor is sharded");
  const auto split = split_of(failure);
  const std::int64_t items = split ? count_items(*split) : 0;
  if (items <= 0 && failure.shard != nullptr) {
    diagnostic.message = fmt::format(
        "this view asks for the sizes of the whole tensor, but each `{}` rank holds 1/{} of it",
        split->axis, split->ranks);
    diagnostic.help = {
        "write -1 for the sharded size, or keep DTensors with `use_local_output=False`"};
    return diagnostic;
  }
  if (items <= 0) {
    diagnostic.help = {
        "redistribute first, so that the sharded dimension stays whole and outermost"};
    return diagnostic;
  }
  const std::string noun = item_noun(sources, diagnostic.location);
  const std::int64_t size = split->shape[split->dim];
  if (items % split->ranks != 0) {
    diagnostic.message = fmt::format("{} {} not divide over {}={}", count_of(items, noun),
                                     items == 1 ? "does" : "do", split->axis, split->ranks);
    diagnostic.help = {
        fmt::format("choose a size of `{}` that divides {}, or replicate this tensor on `{}`",
                    split->axis, items, split->axis)};
  } else {
    diagnostic.message =
        fmt::format("this view asks for {}, but each of the {} `{}` ranks holds {}",
                    count_of(items, noun), split->ranks, split->axis, items / split->ranks);
    diagnostic.help = {fmt::format(
        "write -1 for the number of {}s, or keep DTensors with `use_local_output=False`", noun)};
  }
  diagnostic.label =
      fmt::format("{} = {} × {}, of which each rank gets {:g}", size, count_of(items, noun),
                  size / items, static_cast<double>(size) / static_cast<double>(split->ranks));
  return diagnostic;
}

void find_bad_view(const Evidence& evidence, Findings& findings) {
  for (const Failure& failure : evidence.failures()) {
    if (failure.kind != Failure::Kind::kBadView) {
      continue;
    }
    const Trace& trace = *failure.trace;
    Diagnostic diagnostic = retell_bad_view(failure, evidence.sources());
    if (const LocalShard* shard = failure.shard) {
      diagnostic.notes.push_back(
          fmt::format("{}, this rank's part of dimension {} on `{}`",
                      describe(trace, evidence.sources(), shard->value, "the tensor"), shard->dim,
                      spell_group(shard->axis)));
      relate(diagnostic, location_of_op(trace, shard->cause), "it becomes a local shard here");
    } else {
      failure.describe_operands(diagnostic, evidence.sources());
    }
    diagnostic.notes.push_back("torch says: " + first_line(failure.fact->text("message")));
    findings.push_back(std::move(diagnostic));
  }
}

}  // namespace

const Rule kBadView{
    .name = "bad-view",
    .severity = Severity::kError,
    .summary =
        "a view that the shard does not allow, such as heads that do not divide over the mesh",
    .explanation = R"(A view cannot move data between ranks, so each rank must hold whole items of
the new dimensions. After a column-parallel projection, a rank has `heads / tp` heads: the count
must divide, and code that sees local tensors must not ask for all of them.)",
    .bad = R"py(
wk = parallelize_module(nn.Linear(8, 3 * 4), mesh, ColwiseParallel())
k = wk(torch.randn(2, 8)).view(2, -1, 4)  # 3 heads
)py",
    .good = R"py(
wk = parallelize_module(nn.Linear(8, 4 * 4), mesh, ColwiseParallel())
k = wk(torch.randn(2, 8)).view(2, -1, 4)  # 4 heads
)py",
    .check = find_bad_view,
};

}  // namespace shardlens::rules
