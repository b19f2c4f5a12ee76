#include "server/analysis/variance/dimensions.h"

#include <algorithm>
#include <cstdint>
#include <limits>

namespace shardlens::variance {
namespace {

int rank_of(const TensorType& type) { return static_cast<int>(type.shape.size()); }

/// The number of elements before the sharded dimension survives a reshape. A new dimension of size
/// 1 at that very place is taken for it: one attention head on each rank.
State through_reshape(const State& state, const TensorType& from, const TensorType& to) {
  std::int64_t before = state.outer;
  for (int dim = 0; dim < state.dim; ++dim) {
    before *= from.shape[dim];
  }
  std::int64_t passed = 1;
  for (int dim = 0; dim < rank_of(to) && passed > 0; ++dim) {
    const std::int64_t size = to.shape[dim];
    const bool leading = before == 1 && (state.dim > 0 || from.shape[0] > 1) && !state.guessed();
    if (passed * size > before || (passed == before && size == 1 && !leading)) {
      if (before % passed != 0 || before / passed > std::numeric_limits<std::int32_t>::max()) {
        break;
      }
      State moved = state.along(dim);
      moved.outer = static_cast<std::int32_t>(before / passed);
      return moved;
    }
    passed *= size;
  }
  return state.along(kNoDim);
}

int through_permute(const Call& call, int dim, int rank) {
  if (const Argument* order = find_argument(call, "dims")) {
    const auto place = std::ranges::find_if(order->items, [&](const Argument& item) {
      return item.integer == dim || item.integer + rank == dim;
    });
    return place == order->items.end() ? kNoDim : static_cast<int>(place - order->items.begin());
  }
  const int first = dim_argument(call, "dim0", rank, 0);
  const int second = dim_argument(call, "dim1", rank, -1);
  if (dim == first || dim == second) {
    return first + second - dim;
  }
  return dim;
}

int through_reduction(const Call& call, int dim, const TensorType& from, const TensorType& to) {
  if (reduces_over(call, rank_of(from), dim)) {
    return kNoDim;
  }
  int moved = dim;
  for (int earlier = 0; earlier < dim && rank_of(to) < rank_of(from); ++earlier) {
    moved -= reduces_over(call, rank_of(from), earlier) ? 1 : 0;
  }
  return moved;
}

int destination(const Call& call, const Operator& known, const State& state, const TensorType& from,
                const TensorType& to) {
  const int dim = state.dim;
  const int added = rank_of(to) - rank_of(from);
  switch (known.family) {
    case Family::kPermute:
      return through_permute(call, dim, rank_of(from));
    case Family::kSlice:
      return added == 0 && known.name != "as_strided" ? dim : kNoDim;
    case Family::kSelect: {
      const int dropped = dim_argument(call, "dim", rank_of(from));
      if (dropped == dim) {
        return state.guessed() ? 0 : kNoDim;
      }
      return dropped < dim ? dim - 1 : dim;
    }
    case Family::kConcat:
    case Family::kUnslice:
      if (added == 1 && state.guessed() && dim == 0) {
        return 0;
      }
      return added == 1 && dim_argument(call, "dim", rank_of(to)) <= dim ? dim + 1 : dim;
    case Family::kSum:
    case Family::kStatistic:
      return through_reduction(call, dim, from, to);
    case Family::kCopy:
    case Family::kAssign:
    case Family::kExpand:
    case Family::kAdd:
    case Family::kMultiply:
    case Family::kDivide:
    case Family::kPointwise:
      return dim + added;
    default:
      // Most other operators keep their leading dimensions.
      return dim < rank_of(to) &&
                     std::equal(from.shape.begin(), from.shape.begin() + dim + 1, to.shape.begin())
                 ? dim
                 : kNoDim;
  }
}

}  // namespace

State follow_dimension(const Call& call, const Operator& known, const State& state,
                       const TensorType& from, const TensorType& to) {
  if (state.dim < 0 || state.dim >= rank_of(from)) {
    return state.along(kNoDim);
  }
  if (known.family == Family::kReshape) {
    return through_reshape(state, from, to);
  }
  const int dim = destination(call, known, state, from, to);
  return state.along(dim >= 0 && dim < rank_of(to) ? dim : kNoDim);
}

bool reduces_over(const Call& call, int rank, int dim) {
  const Argument* dims = find_argument(call, "dim");
  const auto names = [&](const Argument& item) {
    return item.integer == dim || item.integer + rank == dim;
  };
  if (dims != nullptr && dims->kind == Argument::Kind::kInteger) {
    return names(*dims);
  }
  return dims == nullptr || dims->items.empty() || std::ranges::any_of(dims->items, names);
}

}  // namespace shardlens::variance
