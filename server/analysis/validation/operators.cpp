#include "server/analysis/validation/operators.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <set>

namespace shardlens::validation {
namespace {

/// Operators by their full names, for all overloads.
const std::map<Trait, std::set<std::string_view>> kTraits = {
    {Trait::kNoEffect,
     {"_c10d_functional._wrap_tensor_autograd", "aten.record_stream", "python.numpy", "python.repr",
      "python.tolist"}},
    {Trait::kUninitialized,
     {"aten.empty", "aten.empty_like", "aten.empty_permuted", "aten.empty_strided",
      "aten.new_empty", "aten.new_empty_strided"}},
    {Trait::kReadsScalar, {"aten._local_scalar_dense"}},
    {Trait::kBookkeeping, {"aten.alias", "aten.detach", "aten.ones_like"}},
    {Trait::kMayCopy, {"aten._unsafe_view"}},
    {Trait::kListOfViews,
     {"aten.chunk", "aten.split", "aten.split_with_sizes", "aten.tensor_split", "aten.unbind"}},
    {Trait::kJoinsStatistics,
     {"aten.batch_norm_gather_stats", "aten.batch_norm_gather_stats_with_counts"}},
    {Trait::kReorders,
     {"aten.gather",
      "aten.index",
      "aten.index_copy",
      "aten.index_copy_",
      "aten.index_put",
      "aten.index_put_",
      "aten.index_select",
      "aten.permute",
      "aten.select",
      "aten.select_scatter",
      "aten.slice",
      "aten.slice_scatter",
      "aten.split",
      "aten.split_with_sizes",
      "aten.split_with_sizes_copy",
      "aten.stack",
      "aten.transpose",
      "aten.transpose_",
      "aten.unsafe_split",
      "aten.unsafe_split_with_sizes"}},
    {Trait::kReshapes, {"aten._reshape_alias", "aten._unsafe_view", "aten.view"}},
    {Trait::kSelectsSamples,
     {"aten.cat", "aten.chunk", "aten.index", "aten.index_select", "aten.narrow", "aten.select",
      "aten.slice", "aten.split", "aten.split_with_sizes", "aten.stack", "aten.tensor_split",
      "aten.unbind"}},
    {Trait::kLooksUp, {"aten.embedding", "aten.gather", "aten.index", "aten.index_select"}},
    {Trait::kBatchNorm,
     {"aten._native_batch_norm_legit", "aten.cudnn_batch_norm", "aten.native_batch_norm"}},
    {Trait::kCountsTargets, {"aten.nll_loss2d_forward", "aten.nll_loss_forward"}},
    {Trait::kClamps, {"aten.clamp", "aten.clamp_max"}},
    {Trait::kMultiplies, {"aten._foreach_mul_", "aten.mul", "aten.mul_"}},
    {Trait::kDivides, {"aten.div", "aten.div_"}},
    {Trait::kMatrixProduct,
     {"aten._addmm_activation",
      "aten._efficient_attention_backward",
      "aten._efficient_attention_forward",
      "aten._grouped_mm",
      "aten._scaled_dot_product_attention_math",
      "aten._scaled_dot_product_cudnn_attention",
      "aten._scaled_dot_product_cudnn_attention_backward",
      "aten._scaled_dot_product_efficient_attention",
      "aten._scaled_dot_product_efficient_attention_backward",
      "aten._scaled_dot_product_flash_attention_for_cpu",
      "aten._scaled_dot_product_flash_attention_for_cpu_backward",
      "aten._trilinear",
      "aten.addbmm",
      "aten.addbmm_",
      "aten.addmm",
      "aten.addmm_",
      "aten.baddbmm",
      "aten.baddbmm_",
      "aten.bmm",
      "aten.linear",
      "aten.linear_backward",
      "aten.matmul",
      "aten.matmul_backward",
      "aten.mm"}},
    {Trait::kConvolution,
     {"aten._convolution", "aten.convolution", "aten.convolution_backward",
      "aten.cudnn_convolution", "aten.cudnn_convolution_transpose"}},
    {Trait::kPrivateResults,
     {"aten._cudnn_attention_forward", "aten._efficient_attention_forward",
      "aten._flash_attention_forward", "aten._scaled_dot_product_attention_math",
      "aten._scaled_dot_product_cudnn_attention", "aten._scaled_dot_product_efficient_attention",
      "aten._scaled_dot_product_flash_attention",
      "aten._scaled_dot_product_flash_attention_for_cpu",
      "aten._scaled_dot_product_fused_attention_overrideable", "aten.nll_loss2d_forward",
      "aten.nll_loss_forward"}},
    {Trait::kIndicesFirst, {"aten.argmax", "aten.argmin", "aten.argsort"}},
    {Trait::kIndicesSecond,
     {"aten.adaptive_max_pool2d", "aten.adaptive_max_pool3d", "aten.cummax", "aten.cummin",
      "aten.fractional_max_pool2d", "aten.fractional_max_pool3d", "aten.kthvalue", "aten.max",
      "aten.max_pool2d_with_indices", "aten.max_pool3d_with_indices", "aten.median", "aten.min",
      "aten.mode", "aten.nanmedian", "aten.sort", "aten.topk"}},
    {Trait::kFaithfulHandler,
     {"aten.argmax", "aten.argmin", "aten.convolution", "aten.convolution_backward", "aten.max",
      "aten.min"}},
};

std::string_view without_overload(std::string_view name) {
  const std::size_t dot = name.find('.');
  return dot == std::string_view::npos ? name : name.substr(0, name.find('.', dot + 1));
}

std::optional<double> number_argument(const Call& call, std::string_view name) {
  const auto found = std::ranges::find(call.arguments, name, &Argument::name);
  if (found == call.arguments.end()) return std::nullopt;
  if (found->kind == Argument::Kind::kInteger) return static_cast<double>(found->integer);
  if (found->kind == Argument::Kind::kFloat) return found->real;
  return std::nullopt;
}

bool same_argument(const Argument& one, const Argument& other) {
  if (one.name != other.name || one.kind != other.kind) return false;
  if (one.name == "device") return (one.text == "cpu") == (other.text == "cpu");
  const bool same_real = one.real == other.real || (std::isnan(one.real) && std::isnan(other.real));
  return same_real && one.integer == other.integer && one.text == other.text &&
         std::ranges::equal(one.items, other.items, same_argument);
}

}  // namespace

bool has_trait(const Call& call, Trait trait) {
  return kTraits.at(trait).contains(without_overload(call.name));
}

bool draws(const Call& call) {
  return call.kind == Call::Kind::kRandom || number_argument(call, "dropout_p").value_or(0) != 0;
}

std::optional<double> divisor_of(const Call& call) {
  const std::optional<double> other = number_argument(call, "other");
  if (other && has_trait(call, Trait::kDivides)) return other;
  if (other && *other != 0 && has_trait(call, Trait::kMultiplies)) return 1 / *other;
  return std::nullopt;
}

bool routes_all_tokens(const Collective& collective) {
  return collective.kind == CollectiveKind::kAllToAll &&
         (std::ranges::adjacent_find(collective.sent, std::not_equal_to()) !=
              collective.sent.end() ||
          collective.sent != collective.received);
}

bool same_arguments(const Call& one, const Call& other) {
  return one.name == other.name &&
         std::ranges::equal(one.arguments, other.arguments, same_argument);
}

std::string spell_operation(std::string_view name) {
  name = name == "pick" ? "split" : without_overload(name);
  for (const std::string_view known : {"aten.", "dtensor."}) {
    if (name.starts_with(known)) name.remove_prefix(known.size());
  }
  return std::string(name);
}

}  // namespace shardlens::validation
