#include "server/analysis/variance/operators.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <utility>

namespace shardlens::variance {
namespace {

constexpr double kEpsilon = 1e-3;

using Members = std::pair<Family, std::string_view>;

constexpr std::array kFamilies{
    Members{Family::kCopy,
            "clone _to_copy to contiguous neg alias detach lift_fresh lift_fresh_copy "
            "_wrap_tensor_autograd wait_tensor"},
    Members{Family::kAssign, "copy"},
    Members{Family::kReshape,
            "view _unsafe_view reshape _reshape_alias view_copy squeeze unsqueeze flatten "
            "unflatten view_as_real view_as_complex"},
    Members{Family::kPermute, "t transpose permute"},
    Members{Family::kExpand, "expand"},
    Members{Family::kSlice,
            "slice narrow split split_with_sizes unsafe_split chunk tensor_split slice_copy "
            "split_with_sizes_copy as_strided"},
    Members{Family::kSelect, "select unbind"},
    Members{Family::kIndex, "index index_select gather take diagonal"},
    Members{Family::kEmbedding, "embedding"},
    Members{Family::kConcat, "cat stack chunk_cat _chunk_cat"},
    Members{Family::kUnslice, "slice_backward select_backward"},
    Members{Family::kAdd, "add sub rsub"},
    Members{Family::kMultiply, "mul"},
    Members{Family::kDivide, "div true_divide"},
    Members{Family::kPointwise,
            "where masked_fill lerp addcmul addcdiv eq ne lt le gt ge logical_and logical_or "
            "bitwise_and bitwise_or"},
    Members{Family::kNonlinear,
            "relu gelu silu mish elu leaky_relu hardtanh hardswish softplus glu tanh sigmoid "
            "log_sigmoid_forward exp expm1 log log1p log2 log10 sqrt rsqrt reciprocal pow square "
            "abs sin cos erf clamp clamp_min clamp_max maximum minimum _softmax _log_softmax "
            "_safe_softmax softmax log_softmax native_layer_norm layer_norm _fused_rms_norm "
            "rms_norm native_group_norm native_batch_norm topk sort"},
    Members{Family::kSum, "sum mean nansum"},
    Members{Family::kStatistic,
            "max min amax amin argmax argmin var std var_mean logsumexp linalg_vector_norm norm"},
    Members{Family::kLoss,
            "mse_loss smooth_l1_loss huber_loss binary_cross_entropy "
            "binary_cross_entropy_with_logits nll_loss_forward nll_loss2d_forward"},
    Members{Family::kProduct, "mm bmm mv dot"},
    Members{Family::kAffine, "addmm baddbmm addmv"},
    Members{Family::kNormBackward, "native_layer_norm_backward _fused_rms_norm_backward"},
    Members{Family::kChannelBackward,
            "convolution_backward native_batch_norm_backward native_group_norm_backward"},
    Members{Family::kEmbeddingBackward, "embedding_dense_backward"},
};

bool lists(std::string_view words, std::string_view word) {
  for (std::size_t begin = 0; begin < words.size();) {
    const std::size_t end = std::min(words.find(' ', begin), words.size());
    if (words.substr(begin, end - begin) == word) {
      return true;
    }
    begin = end + 1;
  }
  return false;
}

std::optional<double> number_of(const Argument* argument) {
  if (argument != nullptr && argument->kind == Argument::Kind::kFloat) {
    return argument->real;
  }
  if (argument != nullptr &&
      (argument->kind == Argument::Kind::kInteger || argument->kind == Argument::Kind::kBool)) {
    return static_cast<double>(argument->integer);
  }
  return std::nullopt;
}

/// Attention and dropout count as random operators even when they drop nothing.
bool draws(const Call& call, std::string_view name) {
  if (call.kind != Call::Kind::kRandom) {
    return false;
  }
  if (name.find("attention") != std::string_view::npos) {
    return number_of(find_argument(call, "dropout_p")).value_or(0) > 0;
  }
  return name.find("dropout") == std::string_view::npos ||
         (number_of(find_argument(call, "p")).value_or(1) > 0 &&
          number_of(find_argument(call, "train")).value_or(1) > 0);
}

void collect_tensors(const Argument& argument, std::vector<int>& positions) {
  if (argument.kind == Argument::Kind::kTensor) {
    positions.push_back(static_cast<int>(argument.integer));
  }
  for (const Argument& item : argument.items) {
    collect_tensors(item, positions);
  }
}

std::vector<int> reads_of(const Call& call, const Operator& known) {
  const bool overwrites =
      known.family == Family::kAssign || known.name == "fill" ||
      (call.kind == Call::Kind::kRandom && (!call.writes.empty() || known.name.ends_with("_like")));
  std::vector<int> reads;
  for (std::size_t index = overwrites ? 1 : 0; index < call.arguments.size(); ++index) {
    if (call.kind != Call::Kind::kFactory && call.arguments[index].name != "out") {
      collect_tensors(call.arguments[index], reads);
    }
  }
  return reads;
}

}  // namespace

Operator classify(const Call& call) {
  const std::string_view full = call.name;
  const std::string_view space = full.substr(0, full.find('.'));
  Operator known{.name = full.substr(std::min(space.size() + 1, full.size()))};
  known.name = known.name.substr(0, known.name.find('.'));
  known.name.remove_suffix(known.name.ends_with('_') ? 1 : 0);
  if (constexpr std::string_view kForeach = "_foreach_"; known.name.starts_with(kForeach)) {
    known.name.remove_prefix(kForeach.size());
    known.elementwise_lists = true;
  } else {
    known.elementwise_lists =
        lists("_fused_adam _fused_adamw _fused_sgd _fused_adagrad", known.name);
  }

  // An op of another library may hold a collective, which these do not.
  const bool is_attention =
      space == "flash_substitute" || full.starts_with("higher_order.flex_attention");
  if (!is_attention && !lists("aten prims fsdp dtensor _c10d_functional", space)) {
    known.family = Family::kCustom;
  } else if (const auto* const members = std::ranges::find_if(
                 kFamilies, [&](const Members& entry) { return lists(entry.second, known.name); });
             members != kFamilies.end()) {
    known.family = members->first;
  }
  known.draws = draws(call, known.name);
  known.reads = reads_of(call, known);
  const auto number = number_of(call.arguments.size() > 1 ? &call.arguments[1] : nullptr);
  if (number && known.family == Family::kMultiply) {
    known.factor = number;
  } else if (number && *number != 0 && known.family == Family::kDivide) {
    known.factor = 1 / *number;
  }
  known.adds_constant = number && known.family == Family::kAdd && std::abs(*number) > kEpsilon;
  return known;
}

bool is_rearrangement(Family family) {
  return family >= Family::kCopy && family <= Family::kDivide && family != Family::kEmbedding;
}

const Argument* find_argument(const Call& call, std::string_view name) {
  const auto argument = std::ranges::find(call.arguments, name, &Argument::name);
  return argument == call.arguments.end() ? nullptr : &*argument;
}

int dim_argument(const Call& call, std::string_view name, int rank, int otherwise) {
  const auto dim = static_cast<int>(number_of(find_argument(call, name)).value_or(otherwise));
  return dim < 0 ? dim + rank : dim;
}

}  // namespace shardlens::variance
