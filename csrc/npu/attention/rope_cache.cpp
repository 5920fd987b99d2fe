// npu_kv_rmsnorm_rope_cache: normalises and rotates keys on their way into a cache.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "npu/attention/latent.h"

namespace npu_sim::npu::attention {
namespace {

// The versions differ in whether and where they return the caches.
op::Results in_order_of_version(const op::Args& args, const std::array<Tensor, 2>& caches,
                                const Tensor& key, const Tensor& value) {
  if (args.short_name().ends_with("_cache")) {
    return {caches[0], caches[1], key, value};
  }
  return args.op.returned.size() == 2 ? op::Results{key, value}
                                      : op::Results{key, value, caches[0], caches[1]};
}

op::Results rope_cache_shapes(const op::Args& args) {
  const Tensor& kv = of_rank(args, "kv", 4);
  const auto with_size = [&](const c10::SymInt& size) {
    return kv.new_empty_symint({kv.sym_size(0), kv.sym_size(1), kv.sym_size(2), size});
  };
  const bool has_v = args.tensor("v").defined();
  return in_order_of_version(args, {args.empty_like("k_cache"), args.empty_like("ckv_cache")},
                             with_size(args.tensor(has_v ? "kv" : "cos").sym_size(-1)),
                             with_size(args.tensor(has_v ? "v" : "gamma").sym_size(-1)));
}

// Each token's slot, as [batch, length]. Without paging, a block is a sequence's whole cache.
Tensor slots_of(const op::Args& args, std::string_view mode, const Tensor& pages, int64_t batch,
                int64_t length) {
  const int64_t block_size = pages.size(1);
  args.require(block_size > 0, "the caches' blocks must not be empty");
  const bool by_block = mode.starts_with("PA_BLK");
  const int64_t each = by_block ? (length + block_size - 1) / block_size : length;
  const Tensor given = integers(args, "index");
  args.require(given.numel() == batch * each, "index must have ", batch * each,
               " items in the mode ", mode, ", but has shape ", given.sizes());
  Tensor index = given.reshape({batch, each});
  if (mode == "Norm") {
    within(args, "index", index, INT64_MIN, block_size);
    return index.add(at::arange(batch).unsqueeze(1), block_size).masked_fill_(index.lt(0), -1);
  }
  if (!by_block) {
    return index;
  }
  const Tensor positions = at::arange(length);
  const Tensor blocks =
      index.floor_divide(block_size).index_select(1, positions.floor_divide(block_size));
  return blocks.mul(block_size).add_(positions.remainder(block_size));
}

op::Results rope_cache(const op::Args& args) {
  const std::string mode =
      choice(args, "cache_mode", {"Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ"});
  args.ignore({"is_output_kv", "k_rope_offset", "c_kv_offset"});
  const Tensor kv = op::widened(of_rank(args, "kv", 4));
  const Tensor& cos = of_rank(args, "cos", 4);
  const int64_t batch = kv.size(0);
  const int64_t length = kv.size(2);
  const int64_t rope = cos.size(3);
  args.require_simulated(kv.size(1) == 1, "more than one head");
  args.require(rope % 2 == 0 && rope <= kv.size(3) && (cos.size(0) == batch || cos.size(0) == 1) &&
                   cos.size(1) == 1 && (cos.size(2) == length || cos.size(2) == 1),
               "cos of shape ", cos.sizes(), " does not fit kv of shape ", kv.sizes());
  const Tensor& sin = args.shaped("sin", cos.sizes());

  Tensor key;
  Tensor value;
  if (args.tensor("v").defined()) {
    value = op::widened(args.shaped("v", {batch, 1, length, args.tensor("v").size(-1)}));
    key = rms_normed(args, kv, "gamma", "epsilon");
    key = at::cat({with_rope(key.slice(3, 0, rope), cos, sin), key.slice(3, rope)}, 3);
  } else {
    value = rms_normed(args, kv.slice(3, 0, kv.size(3) - rope), "gamma", "epsilon");
    key = with_rope(kv.slice(3, kv.size(3) - rope), cos, sin);
  }

  const auto caches = caches_of(args, "k_cache", "ckv_cache");
  const auto keep = [&](const char* name, const Tensor& rows, const char* scale,
                        const char* offset) {
    const Tensor& cache = of_rank(args, name, 4);
    const Tensor pages = mode == "Norm"         ? cache.transpose(1, 2)
                         : mode.ends_with("NZ") ? pages_in_nz_order(args, name)
                                                : cache;
    store(args, pages, slots_of(args, mode, pages, batch, length),
          for_cache(args, cache, rows, scale, offset));
  };
  keep("k_cache", key, "k_rope_scale", "k_rope_offset");
  keep("ckv_cache", value, "c_kv_scale", "c_kv_offset");
  return in_order_of_version(args, caches, args.like("kv", key), args.like("kv", value));
}

const op::Kernels kRopeCacheKernels{
    {"npu::npu_kv_rmsnorm_rope_cache", rope_cache, rope_cache_shapes},
    {"npu::npu_kv_rmsnorm_rope_cache_v2", rope_cache, rope_cache_shapes},
    {"npu::npu_kv_rmsnorm_rope_cache_v2_functional", rope_cache, rope_cache_shapes},
};

}  // namespace
}  // namespace npu_sim::npu::attention
