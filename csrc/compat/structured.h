#pragma once

#include <ATen/TensorIterator.h>

#include "compat/version.h"

namespace npu_sim::compat {

// One of at::meta::structured_*, whose outputs a subclass provides.
template <class Meta>
struct Structured : Meta {
  virtual void prepare_output(int64_t index, at::IntArrayRef sizes, at::IntArrayRef strides,
                              const at::TensorOptions& options) = 0;

#if NPU_SIM_TORCH_BEFORE(2, 13)
  void set_output_raw_strided(int64_t index, at::IntArrayRef sizes, at::IntArrayRef strides,
                              at::TensorOptions options, at::DimnameList names) final {
    set_output(index, sizes, strides, options, names);
  }
#else
  void set_output_raw_strided(int64_t index, at::IntArrayRef sizes, at::IntArrayRef strides,
                              at::TensorOptions options) final {
    set_output(index, sizes, strides, options);
  }
#endif

 private:
  void set_output(int64_t index, at::IntArrayRef sizes, at::IntArrayRef strides,
                  at::TensorOptions options, auto... names) {
    prepare_output(index, sizes, strides, options);
    if constexpr (std::is_base_of_v<at::TensorIteratorBase, Meta>) {
      Meta::set_output_raw_strided(index, sizes, strides, options, names...);
    }
  }
};

}  // namespace npu_sim::compat
