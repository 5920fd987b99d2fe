// Copying tokens into the blocks of a KV cache, and out again.
#include <ATen/ops/arange.h>

#include <numeric>

#include "npu/attention/sequences.h"

namespace npu_sim::npu::attention {
namespace {

// `tokens` are [T, N, D], or [T, N * D].
Tensor pages_for(const op::Args& args, std::string_view cache, const Tensor& tokens) {
  args.require(tokens.dim() == 2 || tokens.dim() == 3, "the tokens of ", cache,
               " must be [T, N, D], but have shape ", tokens.sizes());
  return pages_of(args, cache, tokens.dim() == 3 ? tokens.size(1) : 1, tokens.size(-1));
}

// Where a call names the order of its caches, their shape need not tell.
Tensor pages_in_mode(const op::Args& args, std::string_view name, const Tensor& tokens) {
  if (name_among(args, {"cache_mode"}).empty()) {
    return pages_for(args, name, tokens);
  }
  const Tensor& cache = args.tensor(name);
  args.require(cache.dim() == 4, name, " must have 4 dimensions, but has shape ", cache.sizes());
  return choice(args, "cache_mode", {"Norm", "PA_NZ"}) == "Norm" ? cache : cache.transpose(1, 2);
}

op::Results write_tokens(const op::Args& args, bool to_copies) {
  const Tensor slots = indices(args, name_among(args, {"slot_mapping", "slot_indices"}));
  args.require(slots.dim() == 1, "the slots must be a vector, but have shape ", slots.sizes());
  args.require_simulated(args.tensor("key").dim() < 4, "compressing the keys");
  op::Results caches;
  for (const std::string name : {"key", "value"}) {
    if (const Tensor tokens = tensor_among(args, {name}); tokens.defined()) {
      c10::IValue& cache = args.values[args.op.position_of(name + "_cache")];
      cache = to_copies ? cache.toTensor().clone(at::MemoryFormat::Contiguous) : cache.toTensor();
      store(args, pages_in_mode(args, name + "_cache", tokens), slots, tokens);
      caches.push_back(cache);
    }
  }
  return to_copies ? caches : written_arguments(args);
}

op::Results scatter(const op::Args& args) { return write_tokens(args, /*to_copies=*/false); }
op::Results scatter_to_copies(const op::Args& args) {
  return write_tokens(args, /*to_copies=*/true);
}

op::Results cache_shapes(const op::Args& args) {
  return {args.empty_like("key_cache"), args.empty_like("value_cache")};
}

std::vector<int64_t> lengths_of(const op::Args& args) {
  std::vector<int64_t> lengths = listed(args, name_among(args, {"seq_lens", "context_lens"}));
  if (integer_among(args, {"is_seq_lens_cumsum", "cumsum"}) != 0 && !lengths.empty()) {
    std::adjacent_difference(lengths.begin(), lengths.end(), lengths.begin());
    lengths.erase(lengths.begin());
  }
  return lengths;
}

// Packs the sequences of a cache into `tokens`. A block that does not exist reads as zeros.
Tensor read_tokens(const op::Args& args, std::string_view cache, const Tensor& tokens) {
  const Tensor pages = as_bits(pages_for(args, cache, tokens));
  args.require(tokens.dtype() == args.tensor(cache).dtype(), "the tokens must have the dtype of ",
               cache, ", but have ", tokens.dtype());
  const auto sequences = Sequences::from_counts(
      args, name_among(args, {"seq_lens", "context_lens"}), lengths_of(args), tokens.size(0));
  const Tensor table = indices(args, name_among(args, {"block_tables", "block_table"}));
  const std::vector<int64_t> starts = listed(args, name_among(args, {"seq_offset", "seq_starts"}));
  args.require(table.dim() == 2 && table.size(0) >= sequences.size() &&
                   (starts.empty() || std::ssize(starts) >= sequences.size()),
               "the block table and the offsets must have a row for each of ", sequences.size(),
               " sequences");
  args.require(pages.numel() > 0 && table.size(1) > 0, cache, " and its table must have blocks");
  const int64_t block_size = pages.size(1);
  for (int64_t i = 0; i < sequences.size(); ++i) {
    const Tensor positions = at::arange(sequences.length(i), at::kLong);
    const Tensor columns =
        positions.floor_divide(block_size).add_(starts.empty() ? 0 : starts[i] / block_size);
    const Tensor known_columns = columns.clamp(0, table.size(1) - 1);
    const Tensor blocks = table[i].index_select(0, known_columns);
    const Tensor known_blocks = blocks.clamp(0, pages.size(0) - 1);
    const Tensor missing = columns.ne(known_columns).logical_or_(blocks.ne(known_blocks));
    const Tensor own = sequences.rows(as_bits(tokens).unsqueeze(0), i);
    own.copy_(pages.index({known_blocks, positions.remainder(block_size)})
                  .flatten(1)
                  .masked_fill_(missing.unsqueeze(1), 0)
                  .reshape(own.sizes()));
  }
  return tokens;
}

op::Results gather(const op::Args& args) {
  read_tokens(args, "key_cache", args.tensor("key"));
  read_tokens(args, "value_cache", args.tensor("value"));
  return written_arguments(args);
}

op::Results gather_to_copies(const op::Args& args) {
  return {read_tokens(args, "key_cache", args.tensor("key").clone()),
          read_tokens(args, "value_cache", args.tensor("value").clone())};
}

op::Results token_shapes(const op::Args& args) {
  return {args.empty_like("key"), args.empty_like("value")};
}

// The count of tokens is in the data, so this form cannot be traced.
op::Results load(const op::Args& args) {
  const std::vector<int64_t> lengths = lengths_of(args);
  const int64_t count = std::max<int64_t>(std::reduce(lengths.begin(), lengths.end()), 0);
  op::Results results;
  for (const char* name : {"key_cache", "value_cache"}) {
    const Tensor& cache = args.tensor(name);
    args.require(cache.dim() == 4, name, " must have 4 dimensions, but has shape ", cache.sizes());
    results.emplace_back(
        read_tokens(args, name, cache.new_empty({count, cache.size(2), cache.size(3)})));
  }
  return results;
}

const op::Kernels kCacheKernels{
    {"npu::npu_scatter_pa_kv_cache", scatter, written_arguments},
    {"npu::npu_scatter_pa_kv_cache_functional", scatter_to_copies, cache_shapes},
    {"npu::npu_scatter_pa_cache", scatter, written_arguments},
    {"npu::npu_gather_pa_kv_cache", gather, written_arguments},
    {"npu::npu_gather_pa_kv_cache_functional", gather_to_copies, token_shapes},
    {"atb::_npu_reshape_and_cache", scatter, written_arguments},
    {"atb::_npu_reshape_and_cache_siso", scatter, written_arguments},
    {"atb::npu_paged_cache_load.default", load},
    {"atb::npu_paged_cache_load.out", gather, written_arguments},
};

}  // namespace
}  // namespace npu_sim::npu::attention
