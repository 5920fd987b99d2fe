// npu_mla_prolog_v3: from hidden states to the queries and the cached keys of latent attention.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "npu/attention/latent.h"
#include "rules/precision.h"

namespace npu_sim::npu::attention {
namespace {

// The values of weight_quant_mode that are in int8.
constexpr int64_t kInt8UpProjection = 1;
constexpr int64_t kInt8Projections = 2;

// The values of kv_cache_quant_mode.
constexpr int64_t kCacheByTensor = 1;
constexpr int64_t kCacheByChannel = 2;
constexpr int64_t kCacheByTile = 3;
constexpr double kLeastTilePeak = 1e-4;

struct PrologModes {
  explicit PrologModes(const op::Args& args)
      : weights(integer_in(args, "weight_quant_mode", 0, 5)),
        cache(integer_in(args, "kv_cache_quant_mode", 0, kCacheByTile)),
        quantises_query(weights == kInt8Projections && cache == kCacheByTensor) {
    args.require_simulated(weights <= kInt8Projections, c10::str("weight_quant_mode=", weights));
    args.require(args.integer("query_quant_mode") == (quantises_query ? 1 : 0),
                 "query_quant_mode must be 1 if weight_quant_mode is 2 and kv_cache_quant_mode is "
                 "1, and otherwise 0");
  }

  int64_t weights;
  int64_t cache;
  bool quantises_query;
};

op::Results prolog_shapes(const op::Args& args) {
  const PrologModes modes(args);
  const Tensor& x = args.tensor("token_x");
  args.require(x.dim() == 2 || x.dim() == 3, "token_x must have 2 or 3 dimensions, but has ",
               x.dim());
  const Tensor& up = of_rank(args, "weight_uk", 3);
  const auto for_each_token = [&](std::initializer_list<c10::SymInt> sizes, at::ScalarType dtype) {
    auto shape = x.sym_sizes().slice(0, x.dim() - 1).vec();
    shape.insert(shape.end(), sizes);
    return x.new_empty_symint(shape, dtype);
  };
  const bool has_norm = args.flag("query_norm_flag");
  op::Results results{
      for_each_token({up.sym_size(0), up.sym_size(2)},
                     modes.quantises_query ? at::kChar : at::kBFloat16),
      for_each_token({up.sym_size(0), args.tensor("rope_sin").sym_size(-1)}, at::kBFloat16),
      modes.quantises_query ? for_each_token({up.sym_size(0), 1}, at::kFloat).flatten(0, -3)
                            : Tensor(),
      has_norm ? for_each_token({args.tensor("weight_dq").sym_size(-1)},
                                args.tensor("weight_uq_qr").scalar_type())
               : Tensor(),
      has_norm && modes.weights != 0 ? for_each_token({1}, at::kFloat).flatten(0, -2) : Tensor()};
  if (args.op.returned.size() > results.size()) {
    results.append({args.empty_like("kv_cache"), args.empty_like("kr_cache")});
  }
  return results;
}

// `x` times a weight. If `x` has scales they are both int8, and the product is exact.
Tensor projected(const op::Args& args, const quant::Quantized& x, const char* name,
                 const char* scale) {
  const Tensor& weight = of_rank(args, name, 2);
  args.require(weight.size(0) == x.values.size(1) && weight.dtype() == x.values.dtype() &&
                   x.scale.defined() == (weight.scalar_type() == at::kChar),
               name, " is ", weight.dtype(), " of ", weight.sizes(),
               ", which does not fit an input of ", x.values.dtype(), " ", x.values.sizes(),
               " in this weight_quant_mode");
  if (!x.scale.defined()) {
    return rules::product(x.values, weight);
  }
  return x.values.to(at::kDouble)
      .mm(weight.to(at::kDouble))
      .to(at::kFloat)
      .mul_(x.scale.reshape({-1, 1}))
      .mul_(args.shaped(scale, {1, weight.size(1)}));
}

// The bytes of each token as npu_kv_quant_sparse_flash_attention reads them.
Tensor in_tiles(const op::Args& args, const Tensor& latent, const Tensor& rope) {
  const int64_t tile = integer_in(args, "tile_size", 1, latent.size(1));
  args.require(latent.size(1) % tile == 0, "tile_size must divide ", latent.size(1), ", but is ",
               tile);
  integer_in(args, "ckvkr_repo_mode", 1, 1);
  integer_in(args, "quant_scale_repo_mode", 1, 1);
  const Tensor tiles = latent.unflatten(1, {latent.size(1) / tile, tile});
  const Tensor peaks = tiles.abs().amax(2, /*keepdim=*/true).clamp_min_(kLeastTilePeak);
  if (const Tensor alpha = wide_if_given(args, "k_nope_clip_alpha", {1}); alpha.defined()) {
    peaks.mul_(alpha);
  }
  const Tensor scales = peaks.div(INT8_MAX);
  return at::cat(
      {quant::kInt8.encode(tiles.clamp(peaks.neg(), peaks).div_(scales)).flatten(1),
       rope.to(at::kBFloat16).contiguous().view(at::kChar), scales.flatten(1).view(at::kChar)},
      1);
}

void cache_keys(const op::Args& args, const PrologModes& modes, const Tensor& latent,
                const Tensor& rope) {
  const std::string mode =
      choice(args, "cache_mode", {"PA_BSND", "PA_NZ", "BSND", "TND", "PA_BLK_BSND", "PA_BLK_NZ"});
  args.require_simulated(!mode.starts_with("PA_BLK"), "cache_mode=" + mode);
  args.ignore({"cache_index", "actual_seq_len"});
  const Tensor slots =
      mode.starts_with("PA") ? integers(args, "cache_index") : at::arange(latent.size(0));
  const auto keep = [&](const char* name, const Tensor& rows) {
    const Tensor pages = mode == "PA_NZ" ? pages_in_nz_order(args, name)
                         : mode == "TND" ? of_rank(args, name, 3).unsqueeze(0)
                                         : of_rank(args, name, 4);
    store(args, pages, slots, rows);
  };
  if (modes.cache == kCacheByTile) {
    return keep("kv_cache", in_tiles(args, latent, rope));
  }
  args.require((modes.cache != 0) == args.tensor("quant_scale_ckv").defined() &&
                   (modes.cache == kCacheByChannel) == args.tensor("quant_scale_ckr").defined(),
               "quant_scale_ckv is for kv_cache_quant_mode 1 and 2, and quant_scale_ckr for 2");
  keep("kv_cache", for_cache(args, args.tensor("kv_cache"), latent, "quant_scale_ckv"));
  keep("kr_cache", for_cache(args, args.tensor("kr_cache"), rope, "quant_scale_ckr"));
}

op::Results prolog(const op::Args& args) {
  const PrologModes modes(args);
  op::Results results = prolog_shapes(args);
  const auto give = [&](size_t i, const Tensor& result) {
    if (const Tensor& place = results[i].toTensor(); place.defined()) {
      place.copy_(result.reshape(place.sizes()));
    }
  };
  const Tensor& tokens = args.tensor("token_x");
  quant::Quantized x{tokens.flatten(0, -2), {}};
  if (modes.weights == kInt8Projections) {
    x.scale = args.shaped("dequant_scale_x", {x.values.size(0), 1});
  }
  const Tensor& up = args.floats("weight_uk");
  const int64_t heads = up.size(0);
  const int64_t rope = args.tensor("rope_sin").size(-1);
  auto angles = tokens.sizes().vec();
  angles.back() = rope;
  const Tensor sin = args.shaped("rope_sin", angles).flatten(0, -2);
  const Tensor cos = args.shaped("rope_cos", angles).flatten(0, -2);
  args.require(rope % 2 == 0 &&
                   of_rank(args, "weight_uq_qr", 2).size(1) == heads * (up.size(1) + rope) &&
                   of_rank(args, "weight_dkv_kr", 2).size(1) == up.size(2) + rope,
               "weight_uq_qr ", args.tensor("weight_uq_qr").sizes(), " and weight_dkv_kr ",
               args.tensor("weight_dkv_kr").sizes(), " do not fit weight_uk ", up.sizes(), " and ",
               rope, " features of rope");

  Tensor normed = rms_normed(args, projected(args, x, "weight_dq", "dequant_scale_w_dq"),
                             "rmsnorm_gamma_cq", "rmsnorm_epsilon_cq")
                      .mul_(args.real("qc_qr_scale"));
  quant::Quantized compressed{normed.to(at::kBFloat16), {}};
  if (modes.weights >= kInt8UpProjection) {
    const Tensor smooth = wide_if_given(args, "smooth_scales_cq", {1, normed.size(1)});
    compressed = quant::quantized_rows(smooth.defined() ? normed.mul_(smooth) : normed);
  }
  const auto parts = projected(args, compressed, "weight_uq_qr", "dequant_scale_w_uq_qr")
                         .unflatten(1, {heads, up.size(1) + rope})
                         .split_with_sizes({up.size(1), rope}, 2);
  Tensor query = rules::product(parts[0].to(at::kBFloat16).transpose(0, 1), up)
                     .transpose(0, 1)
                     .to(at::kBFloat16);
  Tensor query_rope = with_rope(parts[1], cos.unsqueeze(1), sin.unsqueeze(1));
  if (modes.quantises_query) {
    // Attention scales the whole score, so the rope is divided by both scales beforehand.
    const quant::Quantized rows = quant::quantized_rows(op::widened(query));
    query = rows.values;
    query_rope = op::widened(query_rope.to(at::kBFloat16))
                     .mul_(args.shaped("quant_scale_ckv", {1}))
                     .div_(rows.scale.unsqueeze(2));
    give(2, rows.scale);
  }
  give(0, query);
  give(1, query_rope);
  give(3, compressed.values);
  give(4, compressed.scale);

  const auto keys = projected(args, x, "weight_dkv_kr", "dequant_scale_w_dkv_kr")
                        .split_with_sizes({up.size(2), rope}, 1);
  const auto caches = caches_of(args, "kv_cache", "kr_cache");
  cache_keys(args, modes,
             rms_normed(args, keys[0], "rmsnorm_gamma_ckv", "rmsnorm_epsilon_ckv")
                 .mul_(args.real("kc_scale")),
             with_rope(keys[1], cos, sin));
  if (args.short_name().ends_with("_functional")) {
    std::ranges::copy(caches, results.end() - 2);
  }
  return results;
}

const op::Kernels kMlaPrologKernels{
    {"npu::npu_mla_prolog_v3", prolog, prolog_shapes},
    {"npu::npu_mla_prolog_v3_functional", prolog, prolog_shapes},
};

}  // namespace
}  // namespace npu_sim::npu::attention
