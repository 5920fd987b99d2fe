// The steps that the ops before latent attention (MLA) share.
#pragma once

#include "npu/attention/sequences.h"
#include "npu/quant/quantize.h"
#include "npu/rotation.h"

namespace npu_sim::npu::attention {

inline Tensor rms_normed(const op::Args& args, const Tensor& x, const char* gamma,
                         const char* epsilon) {
  return x.mul(x.square().mean(-1, /*keepdim=*/true).add_(args.real(epsilon)).rsqrt_())
      .mul_(args.shaped(gamma, {x.size(-1)}));
}

// The even features move to the first half, and stay there.
inline Tensor with_rope(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  const Tensor evens_first = x.unflatten(-1, {x.size(-1) / 2, 2}).mT().flatten(-2);
  return evens_first.mul(cos).addcmul_(rotated(Mode::kHalf, evens_first), sin);
}

// `rows` in the cache's dtype. The scale and the offset are arguments, and may be None.
inline Tensor for_cache(const op::Args& args, const Tensor& cache, const Tensor& rows,
                        const char* scale, const char* offset = "") {
  const bool quantised = cache.element_size() == 1;
  args.require(quantised == args.tensor(scale).defined(), "a cache of ", cache.dtype(),
               quantised ? " needs " : " takes no ", scale);
  if (!quantised) {
    return rows.to(cache.scalar_type());
  }
  const auto by_channel = [&](const char* name) {
    const Tensor given = tensor_among(args, {name});
    args.require(!given.defined() || given.numel() == 1 || given.numel() == rows.size(-1), name,
                 " must have 1 or ", rows.size(-1), " items");
    return given.defined() ? given.flatten() : given;
  };
  args.require_simulated(cache.scalar_type() != at::kByte, "hifloat8");
  return quant::codec_of(args, cache, "")
      .encode(quant::affine(rows, by_channel(scale), by_channel(offset), /*divides=*/false));
}

// The op's two caches, or copies of them for a functional form.
inline std::array<Tensor, 2> caches_of(const op::Args& args, const char* first,
                                       const char* second) {
  std::array<Tensor, 2> caches;
  for (const auto& [cache, name] : {std::tie(caches[0], first), std::tie(caches[1], second)}) {
    c10::IValue& value = args.values[args.op.position_of(name)];
    if (args.short_name().ends_with("_functional")) {
      value = value.toTensor().clone(at::MemoryFormat::Contiguous);
    }
    cache = value.toTensor();
  }
  return caches;
}

}  // namespace npu_sim::npu::attention
