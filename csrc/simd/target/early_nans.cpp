// After an overflow, tensors are often full of NaN. Nothing can beat the first NaN of a line, so a
// scalar loop that stops there is then quicker than any vector.
#include "simd/target/entry_points.h"
#include "simd/target/order.h"

namespace npu_sim::simd::NPU_SIM_TARGET {

bool reduce_by_early_nans(const Reduction& whole) {
  return with_float_order(whole.type, [job = whole]<class O>(O order) {
    using Lane = typename O::Lane;
    const auto reach = smaller<int64_t>(job.reduced.size, 16);
    for (int64_t outer = 0; outer < job.outer.size; ++outer) {
      const Lane* line = static_cast<const Lane*>(job.input) + outer * job.outer.in_stride;
      int64_t out = outer * job.outer.out_stride;
      for (int64_t inner = 0; inner < job.inner.size; ++inner) {
        int64_t index = 0;
        while (!order.is_nan(line[index * job.reduced.in_stride])) {
          if (++index == reach) {
            return false;
          }
        }
        const Lane nan = job.saturates ? 0 : line[index * job.reduced.in_stride];
        static_cast<Lane*>(job.first_output)[out] = nan;
        if (job.fold == Fold::kIndexed) {
          static_cast<int64_t*>(job.second_output)[out] = index;
        } else if (job.fold == Fold::kBoth) {
          static_cast<Lane*>(job.second_output)[out] = nan;
        }
        line += job.inner.in_stride;
        out += job.inner.out_stride;
      }
    }
    return true;
  });
}

}  // namespace npu_sim::simd::NPU_SIM_TARGET
