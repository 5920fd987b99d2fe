// The ops that give a storage a format, and its place in a checkpoint. They follow
// FormatCastKernelNpu.cpp in Ascend/pytorch and conversion/npu_format_cast in hicann/ops-math.
#include <ATen/ops/empty.h>
#include <c10/util/strides.h>
#include <torch/csrc/jit/serialization/pickler.h>

#include "npu/quant/codec.h"
#include "op/registry.h"
#include "rules/refusal.h"
#include "rules/steps.h"
#include "runtime/memory/allocator.h"
#include "runtime/memory/storage_format.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;
using chip::Format;
using runtime::StorageFormat;

struct Request {
  Format format;
  std::optional<at::ScalarType> partner;  // customize_dtype: what a matmul will multiply it by.
};

Format parse_format(int64_t id) {
  for (const chip::FormatInfo& info : chip::all_formats()) {
    if (static_cast<int64_t>(info.format) == id) {
      return info.format;
    }
  }
  TORCH_CHECK(false, "unknown format type:", id);
}

void refuse_unless(bool holds, const Tensor& input, const std::string& reason) {
  if (!holds) {
    rules::refuse("npu_format_cast", input.unsafeGetTensorImpl(), reason);
  }
}

Format fitted(Format format, at::IntArrayRef sizes) {
  if (format == Format::kFractalNz && sizes.size() < 2) {
    TORCH_WARN_ONCE(
        "Cannot create tensor with NZ format while dim < 2, tensor will be created with ND "
        "format.");
  }
  return chip::fitted_format(format, sizes);
}

Format permitted(Format format) {
  if (!chip::is_internal(format) || runtime::internal_formats_allowed()) {
    return format;
  }
  TORCH_WARN_ONCE(
      "Cannot create tensor with internal format while allow_internal_format=False, tensor will be "
      "created with base format.");
  return chip::info_of(format).base;
}

// Labels a fresh tensor, and grows its storage by the format's padding.
void apply_format(const Tensor& tensor, const StorageFormat& label,
                  std::optional<at::ScalarType> partner = std::nullopt) {
  const size_t item_bytes =
      partner ? c10::elementSize(*partner) : std::min<size_t>(tensor.itemsize(), 2);
  size_t bytes = tensor.itemsize();
  try {
    bytes *= chip::stored_elements(label.format, label.sizes, static_cast<int64_t>(item_bytes));
  } catch (const std::invalid_argument& error) {
    TORCH_CHECK(false, error.what());
  }
  runtime::set_storage_format(tensor, label);
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  if (storage && runtime::has_internal_format(*storage.unsafeGetStorageImpl()) &&
      bytes > storage.nbytes()) {
    runtime::resize_storage(*storage.unsafeGetStorageImpl(), bytes);
    runtime::set_storage_format(tensor, label);
  }
}

// On the 950, an internal format is only for the weights of a matmul.
Format weight_format(const Tensor& input, Format from, const Request& request) {
  const auto require = [&](bool holds, const std::string& reason) {
    refuse_unless(holds, input,
                  "call aclnnNpuFormatCastCalculateSizeAndFormat failed, detail:" + reason);
  };
  const at::ScalarType dtype = input.scalar_type();
  require(dtype == at::kChar || dtype == at::kByte || dtype == at::kInt || dtype == at::kHalf ||
              dtype == at::kBFloat16 || dtype == at::kFloat || dtype == at::kFloat8_e4m3fn ||
              dtype == quant::kFloat4,
          c10::str("The dtype of srcTensor must be int8, uint8, int32, float16, bfloat16, float32 "
                   "or float8_e4m3fn, but is ",
                   dtype));
  if (chip::is_nz(from) || !chip::is_nz(request.format)) {
    require(!chip::is_nz(from) || request.format == Format::kNd,
            "unsupported format transformation: FRACTAL_NZ can only become ND");
    refuse_unless(!chip::is_internal(from) || input.is_contiguous(), input,
                  c10::str("npu_format_cast aclnn interface does not support non-contiguous tensor "
                           "with internal format ",
                           chip::info_of(from).name, "."));
    return request.format;
  }
  const at::ScalarType partner =
      request.partner.value_or(input.itemsize() >= 4 ? at::kHalf : dtype);
  const int64_t most = partner == dtype ? 6 : 3;
  require(input.dim() >= 2 && input.dim() <= most,
          c10::str("The shape dim of srcTensor must be between 2 and ", most));
  require(input.sym_numel().maybe_as_int() != 0, "srcTensor must not be empty tensor");
  if (partner != dtype) {
    return c10::elementSize(partner) == 1 ? Format::kFractalNzC32 : Format::kFractalNzC16;
  }
  require(!input.is_floating_point() || input.itemsize() == 1 || input.dim() < 2 ||
              input.sym_size(-2).maybe_as_int() != 1,
          "The axis k of srcTensor cannot be equal to 1");
  return Format::kFractalNz;
}

Tensor cast(const Tensor& input, const Request& request) {
  StorageFormat label = runtime::storage_format(input);
  const Format from = label.format;
  const chip::Formats formats = runtime::rules().chip.family->formats;
  const bool for_weights = formats == chip::Formats::kWeightsOnly;
  const bool stays_plain = !for_weights && from == Format::kNd &&
                           request.format == Format::kFractalNz && label.sizes.size() < 2;
  if (request.format == from || stays_plain) {
    return input;
  }
  if (!chip::is_internal(from) && !chip::is_internal(request.format)) {
    runtime::set_storage_format(input, {request.format, label.sizes});
    return input;
  }
  if (for_weights) {
    label.format = weight_format(input, from, request);
    label.sizes = runtime::known_sizes(input);
  } else {
    refuse_unless(!request.partner || formats != chip::Formats::kOn, input,
                  "customize_dtype is not supported by the current soc version.");
    label.format = fitted(permitted(fitted(request.format, label.sizes)), label.sizes);
    refuse_unless(!chip::is_internal(from) || !chip::is_internal(label.format) ||
                      chip::info_of(from).base == chip::info_of(label.format).base,
                  input,
                  c10::str("unsupported cast from ", chip::info_of(from).name, " to ",
                           chip::info_of(label.format).name));
  }
  const rules::Steps copy_is_never_refused;
  Tensor copy =
      input.clone(for_weights ? at::MemoryFormat::Contiguous : at::MemoryFormat::Preserve);
  apply_format(copy, label, request.partner);
  return copy;
}

Tensor cast_in_place(const Tensor& input, const Request& request) {
  const Tensor result = cast(input, request);
  return result.is_same(input) ? input : input.set_(result);
}

const Tensor& on_card(const op::Args& args, std::string_view name) {
  const Tensor& tensor = args.tensor(name);
  args.require(tensor.is_privateuseone(), "expected an NPU tensor, but got one on ",
               tensor.device());
  return tensor;
}

// The overloads differ in how they name the format, and in which dtypes they take.
Request request_of(const op::Args& args) {
  Request request{quant::has_argument(args, "dst")
                      ? runtime::storage_format(on_card(args, "dst")).format
                      : parse_format(args.integer("acl_format"))};
  for (const std::string_view name : {"input_dtype", "customize_dtype"}) {
    if (quant::option(args, name, -1) != -1) {
      const auto codec = quant::named_codec(args, name);
      request.partner = codec && codec->is_foreign() ? at::kByte : args.dtype(name);
    }
  }
  return request;
}

op::Results format_cast(const op::Args& args) {
  return {cast(on_card(args, "input"), request_of(args))};
}

op::Results format_cast_in_place(const op::Args& args) {
  const Tensor& input = on_card(args, "input");
  if (quant::has_argument(args, "src")) {
    return {input.copy_(on_card(args, "src"))};
  }
  return {cast_in_place(input, request_of(args))};
}

op::Results get_format(const op::Args& args) {
  return {static_cast<int64_t>(runtime::storage_format(on_card(args, "input")).format)};
}

op::Results storage_size(const op::Args& args) {
  const Tensor& input = on_card(args, "input");
  return {static_cast<int64_t>(input.storage().nbytes() / input.itemsize())};
}

op::Results empty_with_format(const op::Args& args) {
  const auto device = args["device"].toOptional<c10::Device>();
  args.require(device && device->is_privateuseone(), "expected an NPU device, but got ",
               device.value_or(c10::kCPU));
  const std::vector<int64_t> sizes = args["size"].toIntVector();
  Format format = parse_format(args.integer("acl_format"));
  if (quant::has_argument(args, "keep_format") && !args.flag("keep_format")) {
    format = permitted(format);
  }
  const Tensor result = at::empty(sizes, args["dtype"].toOptional<at::ScalarType>(),
                                  args["layout"].toOptional<at::Layout>(), device,
                                  args["pin_memory"].toOptional<bool>(), std::nullopt);
  apply_format(result, {fitted(format, sizes), sizes});
  return {result};
}

// A checkpoint describes a storage in the keys of a map. torch_npu needs all of them to load it.
using Description = std::unordered_map<std::string, bool>;

void describe(const Tensor& tensor, Description& description) {
  const auto [format, sizes] = runtime::storage_format(tensor);
  if (format != chip::default_format(sizes.size())) {
    const chip::FormatInfo& info = chip::info_of(format);
    const std::string listed = c10::Join("/", sizes) + "/";
    for (const std::string& key :
         {"base_sizes_/" + listed, "storage_sizes_/" + listed,
          "base_strides_/" + c10::Join("/", c10::contiguous_strides(sizes)) + "/",
          c10::str("origin_format_/", chip::info_of(info.base).name),
          c10::str("npu_format_/", info.name)}) {
      description[key] = true;
    }
  }
}

void restore(const Tensor& tensor, const Description& description) {
  for (const chip::FormatInfo& info : chip::all_formats()) {
    if (description.contains(c10::str("npu_format_/", info.name))) {
      const at::NoGradGuard no_grad;
      cast_in_place(tensor, {info.format});
    }
  }
}

const op::Setup kFormatSetup([] {
  torch::jit::TensorBackendMetaRegistry(c10::kPrivateUse1, describe, restore);
});

const op::Kernels kFormatKernels{
    {"npu::npu_format_cast", format_cast},
    {"npu::_npu_format_cast", format_cast},
    {"npu::npu_format_cast_", format_cast_in_place},
    {"npu::get_npu_format", get_format},
    {"npu::get_storage_size", storage_size},
    {"npu::empty_with_format", empty_with_format},
    {"npu::unsafe_empty_with_format", empty_with_format},
};

}  // namespace
}  // namespace npu_sim::npu
