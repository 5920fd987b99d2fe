// Ops that read or write chosen parts of a tensor.
#include <c10/util/accumulate.h>

#include "npu/arguments.h"
#include "op/registry.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

// value[i] fills each range from start[i, j] to end[i, j] along an axis.
op::Results masked_fill_range(const op::Args& args) {
  const Tensor& input = args.tensor("input");
  const Tensor& value = args.tensor("value");
  const Tensor& starts = args.tensor("start");
  const Tensor& ends = args.tensor("end");
  const int64_t axis = at::maybe_wrap_dim(args.integer("axis"), input.dim(), /*wrap_scalar=*/false);
  args.require(starts.dim() == 2 && starts.sizes() == ends.sizes(),
               "start and end must be 2-D and of one shape, but got ", starts.sizes(), " and ",
               ends.sizes());
  args.require(c10::isIntegralType(starts.scalar_type(), false) && starts.dtype() == ends.dtype(),
               "start and end must be integers of one dtype");
  args.require(value.dim() == 1 && value.size(0) == starts.size(0),
               "value must have an element for each row of start, but has the shape ",
               value.sizes());
  args.require(value.dtype() == input.dtype(), "value must have the input's dtype, ", input.dtype(),
               ", but has ", value.dtype());

  // Along the last of several axes, range j is for input[j]. Otherwise each is for all the input.
  const bool per_sample = axis > 0 && axis == input.dim() - 1;
  args.require(!per_sample || starts.size(1) <= input.size(0), "start has ", starts.size(1),
               " columns, but the input has only ", input.size(0), " samples");
  const Tensor result = input.clone(at::MemoryFormat::Contiguous);
  for (int64_t i = 0; i < starts.size(0); ++i) {
    for (int64_t j = 0; j < starts.size(1); ++j) {
      const auto start = starts[i][j].item<int64_t>();
      const auto end = ends[i][j].item<int64_t>();
      args.require(start >= end || (start >= 0 && end <= input.size(axis)), "the range from ",
                   start, " to ", end, " is out of bounds for the size ", input.size(axis));
      if (start < end) {
        (per_sample ? result.narrow(0, j, 1) : result).slice(axis, start, end).copy_(value[i]);
      }
    }
  }
  return {result};
}

// Each row of `indices` names a slice by its first coordinates. One with a -1 is padding.
void scatter_slices(const op::Args& args, const Tensor& target) {
  require_dtype_of(args, "input", {"updates"});
  const Tensor indices = integers(args, "indices");
  const int64_t depth = indices.dim() > 0 ? indices.size(-1) : 0;
  args.require(depth >= 1 && depth <= target.dim(), "the last size of indices must be from 1 to ",
               target.dim(), ", but they have the shape ", indices.sizes());
  Tensor coordinates = indices.reshape({indices.numel() / depth, depth});
  at::DimVector shape(target.sizes().slice(depth - 1));
  shape[0] = coordinates.size(0);
  args.require(args.tensor("updates").numel() == c10::multiply_integers(shape),
               "updates must hold slices of the shape ", at::IntArrayRef(shape), ", but has ",
               args.tensor("updates").sizes());
  Tensor updates = args.tensor("updates").reshape(shape);
  if (const Tensor used = coordinates.ne(-1).all(1).nonzero().flatten(); used.numel() < shape[0]) {
    coordinates = coordinates.index_select(0, used);
    updates = updates.index_select(0, used);
  }
  const c10::List<std::optional<Tensor>> axes;
  for (int64_t dim = 0; dim < depth; ++dim) {
    axes.push_back(within(args, "indices", coordinates.select(1, dim), 0, target.size(dim)));
  }
  target.index_put_(axes, updates);
}

// Writes `update` into `sample` from the position `start` of an axis.
void write_run(const op::Args& args, const Tensor& sample, const Tensor& update, int64_t axis,
               int64_t start) {
  args.require(sample.dim() == update.dim() && sample.dtype() == update.dtype(),
               "updates must have the input's dtype and rank");
  const int64_t length = update.size(axis);
  args.require(start >= 0 && start <= sample.size(axis) - length, "an update of ", length,
               " from the index ", start, " is out of range for the size ", sample.size(axis));
  const Tensor place = sample.narrow(axis, start, length);
  args.require(place.sizes() == update.sizes(), "an update of the shape ", update.sizes(),
               " does not fit a sample of ", sample.sizes());
  place.copy_(update);
}

// For each sample of `updates`, one index or two.
Tensor indices_by_sample(const op::Args& args) {
  const Tensor indices = integers(args, "indices");
  const int64_t samples = args.tensor("updates").size(0);
  args.require((indices.dim() == 1 || (indices.dim() == 2 && indices.size(1) == 2)) &&
                   indices.size(0) == samples,
               "indices must have the shape [", samples, "] or [", samples, ", 2], but has ",
               indices.sizes());
  return indices.dim() == 1 ? indices.unsqueeze(1) : indices;
}

// `axis` counts the axes of `updates`. This one counts those of a sample.
int64_t axis_of_sample(const op::Args& args) {
  const int64_t axis =
      at::maybe_wrap_dim(args.integer("axis"), args.tensor("updates").dim(), /*wrap_scalar=*/false);
  args.require(axis > 0, "axis must not be that of the batch");
  return axis - 1;
}

// Two indices are the sample to write and the start.
void scatter_runs(const op::Args& args, const Tensor& target) {
  const int64_t axis = axis_of_sample(args);
  const Tensor indices = indices_by_sample(args);
  const auto index = indices.accessor<const int64_t, 2>();
  for (int64_t i = 0; i < indices.size(0); ++i) {
    const int64_t sample = indices.size(1) == 2 ? index[i][0] : i;
    args.require(sample >= 0 && sample < target.size(0), "the sample ", sample,
                 " is out of range for a batch of ", target.size(0));
    write_run(args, target[sample], args.tensor("updates")[i], axis, index[i][indices.size(1) - 1]);
  }
}

using Scatter = void (*)(const op::Args&, const Tensor&);

template <Scatter kScatter>
op::Results in_place(const op::Args& args) {
  kScatter(args, args.tensor("input"));
  return {args.tensor("input")};
}

template <Scatter kScatter>
op::Results on_a_copy(const op::Args& args) {
  const Tensor copy = args.tensor("input").clone();
  kScatter(args, copy);
  return {copy};
}

// Each tensor is one sample. Two indices are the start and the length.
void scatter_list(const op::Args& args, const std::vector<Tensor>& samples) {
  args.require(args["reduce"].toStringRef() == "update", "reduce must be 'update'");
  const int64_t axis = axis_of_sample(args);
  const Tensor indices = indices_by_sample(args);
  const Tensor& mask = args.tensor("mask");
  const int64_t count = indices.size(0);
  args.require(std::ssize(samples) == count && (!mask.defined() || mask.sizes().equals({count})),
               "the input and the mask must have an item for each of the ", count, " updates");
  const auto index = indices.accessor<const int64_t, 2>();
  for (int64_t i = 0; i < count; ++i) {
    const Tensor update = args.tensor("updates")[i];
    const int64_t length = indices.size(1) == 2 ? index[i][1] : update.size(axis);
    args.require(length >= 0 && length <= update.size(axis), "the length ", length,
                 " is out of range for an update of ", update.size(axis));
    if (!mask.defined() || mask[i].item<bool>()) {
      write_run(args, samples[i], update.narrow(axis, 0, length), axis, index[i][0]);
    }
  }
}

op::Results scatter_list_in_place(const op::Args& args) {
  scatter_list(args, args["input"].toTensorVector());
  return {};
}

op::Results copies(const op::Args& args) {
  return {op::map_tensors(args["input"], [](const Tensor& sample) {
    return sample.clone(at::MemoryFormat::Contiguous);
  })};
}

op::Results scatter_list_on_copies(const op::Args& args) {
  op::Results results = copies(args);
  scatter_list(args, results[0].toTensorVector());
  return results;
}

std::vector<c10::SymInt> gathered_shape(const op::Args& args) {
  auto shape = args.tensor("index").sym_sizes().vec();
  shape.push_back(of_rank(args, "input", 2).sym_size(1));
  return shape;
}

Tensor row_numbers(const op::Args& args, int64_t rows) {
  return within(args, "index", integers(args, "index"), 0, rows).flatten();
}

op::Results gather_rows(const op::Args& args) {
  const Tensor& table = of_rank(args, "input", 2);
  return {
      table.index_select(0, row_numbers(args, table.size(0))).view_symint(gathered_shape(args))};
}

op::Results gather_rows_backward(const op::Args& args) {
  const std::vector<int64_t> table = args["self_sizes"].toIntVector();
  args.require(table.size() == 2, "self_sizes must be [rows, width]");
  at::DimVector shape(args.tensor("index").sizes());
  shape.push_back(table[1]);
  const Tensor rows = row_numbers(args, table[0]);
  const Tensor grad = op::widened(args.shaped("grad", shape)).reshape({rows.numel(), table[1]});
  return {args.like("grad", grad.new_zeros(table).index_add_(0, rows, grad))};
}

// A hint for the chip's cache, with no effect on values.
op::Results prefetch(const op::Args& args) {
  const auto bytes = static_cast<int64_t>(args.tensor("input").nbytes());
  const int64_t offset = args.integer("offset");
  args.require(args.integer("max_size") > 0, "max_size should be greater than zero, but got ",
               args.integer("max_size"));
  args.require(offset >= 0, "offset should not be smaller than zero, but got ", offset);
  args.require(offset < bytes, "offset out of range of tensor size, tensor size: ", bytes,
               ", offset: ", offset);
  return {};
}

const op::Kernels kIndexingKernels{
    {"npu::npu_masked_fill_range", masked_fill_range, like_first},
    {"npu::npu_scatter_nd_update", on_a_copy<scatter_slices>, like_first},
    {"npu::npu_scatter_nd_update_", in_place<scatter_slices>, first_itself},
    {"npu::scatter_update", on_a_copy<scatter_runs>, like_first},
    {"npu::scatter_update_", in_place<scatter_runs>, first_itself},
    {"npu::npu_scatter_list", scatter_list_on_copies, copies},
    {"npu::npu_scatter_list_", scatter_list_in_place, no_results},
    {"npu::npu_gather_sparse_index", gather_rows,
     [](const op::Args& args) {
       return op::Results{args.tensor("input").new_empty_symint(gathered_shape(args))};
     }},
    {"npu::npu_gather_sparse_index_backward", gather_rows_backward,
     [](const op::Args& args) {
       return op::Results{
           args.tensor("grad").new_empty_symint(args["self_sizes"].toSymIntVector())};
     }},
    {"npu::npu_prefetch", prefetch, no_results},
};

}  // namespace
}  // namespace npu_sim::npu
