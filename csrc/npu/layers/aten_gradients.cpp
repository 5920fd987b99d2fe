// The backward ops that torch_npu has of its own for PyTorch's FFTs and repeat_interleave.
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/ops/_fft_c2c.h>
#include <ATen/ops/_fft_r2c.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/fft_ifft.h>
#include <ATen/ops/real.h>
#include <ATen/ops/view_as_complex.h>

#include "npu/arguments.h"
#include "op/registry.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

op::Results unrepeated_shapes(const op::Args& args) {
  const Tensor& grad = args.tensor("grad");
  const bool is_whole = c10::isIntegralType(grad.scalar_type(), /*includeBool=*/true);
  return {grad.new_empty_symint(args.tensor("input").sym_sizes(),
                                is_whole ? at::kLong : grad.scalar_type())};
}

op::Results unrepeated(const op::Args& args) {
  const Tensor& input = args.tensor("input");
  const auto given = args["dim"].toOptional<int64_t>();
  at::DimVector shape = given ? at::DimVector(input.sizes()) : at::DimVector{input.numel()};
  const int64_t dim = at::maybe_wrap_dim(given.value_or(0), std::ssize(shape), false);
  const Tensor result = unrepeated_shapes(args)[0].toTensor();
  const Tensor grad = op::widened(args.tensor("grad").to(result.scalar_type()));
  const Tensor sums = grad.new_zeros(shape);
  const Tensor repeats = args["repeats"].isTensor()
                             ? integers(args, "repeats").flatten()
                             : grad.new_full({1}, args.integer("repeats"), at::kLong);
  args.require(repeats.numel() == 1 || repeats.numel() == shape[dim], "repeats must have 1 or ",
               shape[dim], " elements, but has ", repeats.numel());
  const Tensor counts = within(args, "repeats", repeats, 0, INT32_MAX).expand({shape[dim]});
  shape[dim] = counts.sum().item<int64_t>();
  args.require(grad.sizes() == at::IntArrayRef(shape), "grad must have the shape ",
               at::IntArrayRef(shape), ", but has ", grad.sizes());
  const Tensor index = at::arange(counts.numel(), counts.options()).repeat_interleave(counts, 0);
  return {result.copy_(sums.index_add_(dim, index, grad).view(input.sizes()))};
}

// The axes of a transform. A one-sided one halves the last.
std::vector<int64_t> transformed_axes(const op::Args& args) {
  std::vector<int64_t> axes = args["dim"].toIntVector();
  args.require(!axes.empty(), "dim must not be empty");
  at::maybe_wrap_dims(axes, args.tensor("grad").dim(), /*wrap_scalars=*/false);
  at::dim_list_to_bitset(axes, args.tensor("grad").dim());  // Raises if an axis repeats.
  return axes;
}

op::Results signal_grad_shapes(const op::Args& args) {
  const Tensor& grad = args.tensor("grad");
  args.require(grad.is_complex(), "grad must be complex, but got ", grad.dtype());
  auto shape = grad.sym_sizes().vec();
  c10::SymInt& length = shape[transformed_axes(args).back()];
  length = args.flag("onesided") ? length.max(args.integer("last_dim_size")) : length;
  return {grad.new_empty_symint(shape, c10::toRealValueType(grad.scalar_type()))};
}

// The backward of a transform from real to complex.
op::Results signal_grad(const op::Args& args) {
  const Tensor result = signal_grad_shapes(args)[0].toTensor();
  if (result.numel() == 0) {
    return {result};
  }
  const Tensor& grad = args.tensor("grad");
  const std::vector<int64_t> axes = transformed_axes(args);
  const Tensor both_sides = result.new_zeros(result.sizes(), at::kComplexDouble);
  both_sides.narrow(axes.back(), 0, grad.size(axes.back())).copy_(grad);
  return {result.copy_(at::real(
      at::_fft_c2c(both_sides, axes, integer_in(args, "normalization", 0, 2), /*forward=*/false)))};
}

op::Results half_spectrum_grad_shapes(const op::Args& args) {
  const Tensor& grad = args.tensor("grad");
  args.require(grad.is_floating_point(), "grad must hold real floats, but got ", grad.dtype());
  auto shape = grad.sym_sizes().vec();
  c10::SymInt& length = shape[transformed_axes(args).back()];
  length = length / 2 + 1;
  return {grad.new_empty_symint(shape, c10::toComplexType(grad.scalar_type()))};
}

// The backward of one from complex to real. Frequencies with a mirror image count twice.
op::Results half_spectrum_grad(const op::Args& args) {
  const Tensor result = half_spectrum_grad_shapes(args)[0].toTensor();
  const Tensor& grad = args.tensor("grad");
  if (grad.numel() == 0) {
    return {result.zero_()};
  }
  const std::vector<int64_t> axes = transformed_axes(args);
  const Tensor spectrum = at::_fft_r2c(grad.to(at::kDouble), axes,
                                       integer_in(args, "normalization", 0, 2), /*onesided=*/true);
  spectrum.narrow(axes.back(), 1, grad.size(axes.back()) - spectrum.size(axes.back())).mul_(2);
  return {result.copy_(spectrum)};
}

bool has_complex_frames(const op::Args& args) {
  const Tensor& window = args.tensor("window");
  return args.tensor("input").is_complex() || (window.defined() && window.is_complex());
}

int64_t window_length(const op::Args& args) {
  return args["win_length"].toOptional<int64_t>().value_or(args.integer("n_fft"));
}

// As the vendor's, it has the dtype of the gradient times the window, and one signal gets two more
// axes.
op::Results stft_backward_shapes(const op::Args& args) {
  const Tensor& input = args.tensor("input");
  args.require(input.dim() == 1 || input.dim() == 2, "input must have 1 or 2 dimensions, but has ",
               input.dim());
  at::ScalarType dtype = c10::toRealValueType(args.tensor("grad_output").scalar_type());
  if (const Tensor& window = args.tensor("window"); window.defined()) {
    dtype = c10::promoteTypes(dtype, c10::toRealValueType(window.scalar_type()));
  } else if (window_length(args) < args.integer("n_fft")) {
    dtype = c10::promoteTypes(dtype, c10::toRealValueType(input.scalar_type()));
  }
  auto shape = input.sym_sizes().vec();
  shape.insert(shape.begin(), input.dim() == 1 ? 2 : 0, 1);
  return {input.new_empty_symint(shape, input.is_complex() ? c10::toComplexType(dtype) : dtype)};
}

// [..., frequencies, frames].
Tensor spectrum_grad(const op::Args& args, int64_t size, int64_t frames) {
  const bool complex_frames = has_complex_frames(args);
  const bool is_complex = args["return_complex"].toOptional<bool>().value_or(complex_frames);
  const bool onesided = args["onesided"].toOptional<bool>().value_or(!complex_frames);
  at::DimVector shape(args.tensor("input").sizes());
  shape.back() = onesided ? size / 2 + 1 : size;
  shape.push_back(frames);
  if (!is_complex) {
    shape.push_back(2);
  }
  const Tensor& grad = args.tensor("grad_output");
  args.require(grad.sizes() == at::IntArrayRef(shape) && grad.is_complex() == is_complex,
               "grad_output must be ", is_complex ? "complex" : "real", " with the shape ",
               at::IntArrayRef(shape), ", but is ", grad.dtype(), " of ", grad.sizes());
  return is_complex ? grad.to(at::kComplexDouble)
                    : at::view_as_complex(grad.to(at::kDouble).contiguous());
}

op::Results stft_backward(const op::Args& args) {
  const Tensor result = stft_backward_shapes(args)[0].toTensor();
  const int64_t length = result.size(-1);
  const int64_t size = integer_in(args, "n_fft", 1, length);
  const int64_t hop = args["hop_length"].toOptional<int64_t>().value_or(size / 4);
  args.require(hop > 0, "expected hop_length > 0, but got ", hop);
  const int64_t width = window_length(args);
  const Tensor& given = args.tensor("window");
  args.require(width > 0 && width <= size && (!given.defined() || given.sizes().equals({width})),
               "win_length must be from 1 to n_fft and be the window's length, but is ", width);
  const int64_t left = (size - width) / 2;
  const Tensor window = at::constant_pad_nd(given.defined() ? given : result.new_ones({width}),
                                            {left, size - width - left});
  const Tensor frames = at::fft_ifft(spectrum_grad(args, size, 1 + (length - size) / hop).mT(),
                                     size, -1, args.flag("normalized") ? "ortho" : "forward")
                            .mul(window.conj())
                            .flatten(-2);
  const Tensor places = at::arange(length, at::kLong).unfold(0, size, hop).flatten();
  const Tensor sums = frames.new_zeros(args.tensor("input").sizes()).index_add_(-1, places, frames);
  return {result.copy_(result.is_complex() ? sums : at::real(sums))};
}

const op::Kernels kAtenGradientsKernels{
    {"npu::repeat_interleave_backward_int", unrepeated, unrepeated_shapes},
    {"npu::repeat_interleave_backward_tensor", unrepeated, unrepeated_shapes},
    {"npu::fft_r2c_backward", signal_grad, signal_grad_shapes},
    {"npu::fft_c2r_backward", half_spectrum_grad, half_spectrum_grad_shapes},
    {"npu::stft_backward", stft_backward, stft_backward_shapes},
};

}  // namespace
}  // namespace npu_sim::npu
