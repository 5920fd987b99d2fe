#include "simd/target/entry_points.h"

#include "simd/target/vector.h"

namespace npu_sim::simd::NPU_SIM_TARGET {

constinit const Kernels kKernels{
    .select = select,
    .classify = classify,
    .publish_stores = publish_stores,
    .reduce_rows = reduce_rows,
    .reduce_columns = reduce_columns,
    .reduce_by_early_nans = reduce_by_early_nans,
#ifdef __AVX2__
    .dot_products = dot_products,
#endif
    .copy = copy,
    .peak_magnitude = peak_magnitude,
    .saturate = saturate,
    .unscale = unscale,
    .round = round,
    .random_words = random_words,
};

}  // namespace npu_sim::simd::NPU_SIM_TARGET
