#include "server/analysis/estimate/operators.h"

#include <functional>
#include <initializer_list>
#include <map>
#include <sstream>
#include <string>
#include <utility>

#include "server/analysis/wording.h"

namespace shardlens::estimate {
namespace {

using Names = std::initializer_list<std::pair<Family, const char*>>;

/// An operator's in-place form is not listed.
const Names kOperators = {
    {Family::kNoKernel,
     "empty empty_like empty_strided empty_permuted new_empty new_empty_strided lift_fresh "
     "record_stream resize set _assert_async _assert_scalar _assert_tensor_metadata "
     "inductor.resize_storage_bytes"},
    {Family::kFill,
     "zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full zero fill arange "
     "linspace eye scalar_tensor tril_indices triu_indices nll_loss_backward nll_loss2d_backward"},
    {Family::kPointwise,
     "add sub rsub mul div neg abs sgn sign reciprocal pow square sqrt rsqrt exp exp2 expm1 log "
     "log2 log10 log1p logaddexp xlogy sin cos tan asin acos atan atan2 sinh cosh tanh erf erfc "
     "erfinv lgamma digamma floor ceil round trunc frac floor_divide remainder fmod addcmul "
     "addcdiv "
     "lerp clamp clamp_min clamp_max maximum minimum fmax fmin copysign hypot nan_to_num where "
     "masked_fill eq ne lt le gt ge isnan isinf isposinf isneginf isin signbit logical_and "
     "logical_or logical_not logical_xor bitwise_and bitwise_or bitwise_not bitwise_xor "
     "bitwise_left_shift bitwise_right_shift __lshift__ __rshift__ polar complex angle "
     "conj_physical _conj_physical tril triu relu threshold threshold_backward leaky_relu "
     "leaky_relu_backward gelu gelu_backward silu silu_backward sigmoid sigmoid_backward "
     "tanh_backward logit logit_backward elu elu_backward celu mish mish_backward softplus "
     "softplus_backward hardtanh hardtanh_backward hardswish hardswish_backward hardsigmoid "
     "hardsigmoid_backward log_sigmoid_forward log_sigmoid_backward glu glu_backward _prelu_kernel "
     "_prelu_kernel_backward native_dropout_backward mse_loss_backward smooth_l1_loss_backward "
     "huber_loss_backward binary_cross_entropy_backward _amp_update_scale"},
    {Family::kCopy, "_to_copy copy clone lift_fresh_copy"},
    {Family::kRandom,
     "native_dropout bernoulli normal uniform random exponential rand randn randint rand_like "
     "randn_like randint_like"},
    {Family::kJoin,
     "cat stack _chunk_cat split_with_sizes_copy fsdp.chunk_cat fsdp.split_with_sizes_copy repeat "
     "flip roll constant_pad_nd slice_backward select_backward diagonal_backward unfold_backward "
     "slice_scatter select_scatter diag_embed pixel_shuffle pixel_unshuffle"},
    {Family::kPack, "fsdp.all_gather_copy_in"},
    {Family::kForeach,
     "_fused_adam _fused_adamw _fused_sgd _fused_adagrad "
     "_amp_foreach_non_finite_check_and_unscale"},
    {Family::kReduction,
     "sum nansum mean prod max min amax amin aminmax argmax argmin any all var std var_mean "
     "std_mean norm linalg_vector_norm linalg__powsum logsumexp count_nonzero trace dot vdot "
     "mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits"},
    {Family::kSoftmax, "_softmax _safe_softmax _log_softmax"},
    {Family::kSoftmaxBackward, "_softmax_backward_data"},
    {Family::kLogSoftmaxBackward, "_log_softmax_backward_data"},
    {Family::kNorm,
     "native_layer_norm _fused_rms_norm native_group_norm native_batch_norm cudnn_batch_norm "
     "_native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_with_update "
     "batch_norm_stats batch_norm_elemt batch_norm_gather_stats_with_counts "
     "_weight_norm_interface"},
    {Family::kNormBackward,
     "native_layer_norm_backward _fused_rms_norm_backward native_group_norm_backward "
     "native_batch_norm_backward cudnn_batch_norm_backward batch_norm_backward "
     "batch_norm_backward_reduce batch_norm_backward_elemt _weight_norm_interface_backward"},
    {Family::kGather,
     "embedding index _unsafe_index index_select gather take nll_loss_forward nll_loss2d_forward "
     "searchsorted bucketize repeat_interleave"},
    {Family::kScatter,
     "embedding_dense_backward index_put _index_put_impl _unsafe_index_put index_add index_copy "
     "index_fill index_reduce scatter scatter_add scatter_reduce masked_scatter put"},
    {Family::kWindow,
     "cumsum cumprod cummax logcumsumexp histc avg_pool2d avg_pool2d_backward avg_pool3d "
     "avg_pool3d_backward _adaptive_avg_pool2d _adaptive_avg_pool2d_backward "
     "max_pool2d_with_indices max_pool2d_with_indices_backward max_pool3d_with_indices "
     "max_pool3d_with_indices_backward upsample_nearest2d upsample_nearest2d_backward "
     "upsample_bilinear2d upsample_bilinear2d_backward reflection_pad2d reflection_pad2d_backward "
     "replication_pad2d replication_pad2d_backward im2col col2im"},
    {Family::kSort, "sort topk kthvalue median randperm multinomial"},
    {Family::kSelection, "nonzero masked_select _unique2 unique_dim unique_consecutive bincount"},
    {Family::kProduct, "mm bmm mv _int_mm _scaled_mm _grouped_mm _scaled_grouped_mm"},
    {Family::kBiasedProduct, "addmm baddbmm addbmm addmv _addmm_activation"},
    {Family::kConvolution, "convolution _convolution"},
    {Family::kConvolutionBackward, "convolution_backward"},
};

const Names kForwardAttention = {
    {Family::kFlashAttention,
     "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu"},
    {Family::kCudnnAttention, "_scaled_dot_product_cudnn_attention"},
    {Family::kEfficientAttention, "_scaled_dot_product_efficient_attention"},
    {Family::kFlexAttention, "higher_order.flex_attention"},
};

using OperatorTable = std::map<std::string, Operator, std::less<>>;

OperatorTable operator_table() {
  OperatorTable table;
  const auto add = [&](const Names& rows, const std::string& suffix) {
    for (const auto& [family, names] : rows) {
      std::istringstream words(names);
      for (std::string name; words >> name;) table[name + suffix] = {family, !suffix.empty()};
    }
  };
  add(kOperators, "");
  add(kForwardAttention, "");
  add(kForwardAttention, "_backward");
  return table;
}

}  // namespace

Operator classify(const Call& call) {
  static const OperatorTable table = operator_table();
  const bool may_launch = call.kind == Call::Kind::kCompute || call.kind == Call::Kind::kFactory ||
                          call.kind == Call::Kind::kRandom;
  if (!may_launch) return {Family::kNoKernel};
  std::string name = operator_name(call);
  if (name.starts_with("_foreach_")) return {Family::kForeach};
  if (name.ends_with('_') && !name.ends_with("__")) name.pop_back();
  const auto found = table.find(name);
  return found == table.end() ? Operator{} : found->second;
}

bool is_fusible(Family family) {
  switch (family) {
    case Family::kFill:
    case Family::kPointwise:
    case Family::kCopy:
    case Family::kRandom:
    case Family::kJoin:
    case Family::kForeach:
    case Family::kReduction:
    case Family::kSoftmax:
    case Family::kSoftmaxBackward:
    case Family::kLogSoftmaxBackward:
    case Family::kNorm:
    case Family::kNormBackward:
    case Family::kGather:
      return true;
    default:
      return false;
  }
}

}  // namespace shardlens::estimate
