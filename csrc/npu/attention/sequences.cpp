#include "npu/attention/sequences.h"

namespace npu_sim::npu::attention {
namespace {

constexpr int64_t kNzBytes = 32;

}  // namespace

Sequences Sequences::padded(const op::Args& args, std::string_view lengths, int64_t batch,
                            int64_t tokens) {
  const std::vector<int64_t> given = listed(args, lengths);
  args.require(given.size() <= 1 || std::ssize(given) >= batch, lengths, " must have 1 or ", batch,
               " items, but has ", given.size());
  Sequences all(args, lengths);
  for (int64_t i = 0; i < batch; ++i) {
    const int64_t length = given.empty() ? tokens : given[given.size() == 1 ? 0 : i];
    args.require(length >= 0 && length <= tokens, "the length ", length, " in ", lengths,
                 " is out of range: it must be 0 to ", tokens);
    all.spans.push_back({0, length});
  }
  return all;
}

Sequences Sequences::paged(const op::Args& args, std::string_view lengths, int64_t batch,
                           std::string_view table) {
  args.require(batch == 0 || !listed(args, lengths).empty(), table, " needs ", lengths);
  Sequences all = padded(args, lengths, batch, INT32_MAX);
  all.table_ = indices(args, table);
  args.require(all.table_.dim() == 2 && all.table_.size(0) >= batch, table,
               " must have a row for each of ", batch, " sequences, but has shape ",
               all.table_.sizes());
  return all;
}

Sequences Sequences::from_counts(const op::Args& args, std::string_view name,
                                 at::IntArrayRef counts, int64_t tokens) {
  args.require(!counts.empty() || tokens == 0, "packed tokens need ", name);
  Sequences all(args, name);
  all.packed_ = true;
  int64_t start = 0;
  for (const int64_t count : counts) {
    args.require(count >= 0, name, " has the negative length ", count);
    args.require(count <= tokens - start, name, " counts more than the ", tokens, " tokens given");
    all.spans.push_back({start, count});
    start += count;
  }
  return all;
}

Sequences Sequences::from_totals(const op::Args& args, std::string_view totals, int64_t tokens) {
  std::vector<int64_t> counts = listed(args, totals);
  int64_t previous = 0;
  for (int64_t& item : counts) {
    args.require(item >= 0, totals, " must hold running totals, but has ", item);
    item = std::max<int64_t>(item - std::exchange(previous, item), 0);
  }
  return from_counts(args, totals, counts, tokens);
}

Sequences Sequences::in_layout(const op::Args& args, std::string_view lengths,
                               std::string_view layout, const Tensor& tensor) {
  return layout.find('T') == std::string_view::npos
             ? padded(args, lengths, tensor.size(0), tensor.size(1))
             : from_totals(args, lengths, tensor.size(1));
}

Sequences Sequences::of_keys(const op::Args& args, std::string_view lengths,
                             std::string_view layout, const Tensor& tensor,
                             const Sequences& queries) {
  Sequences keys = layout == "PA_BSND" ? paged(args, lengths, queries.size(), "block_table")
                                       : in_layout(args, lengths, layout, tensor);
  keys.require_size_of(queries);
  return keys;
}

void Sequences::require_size_of(const Sequences& queries) const {
  args_->require(size() == queries.size(), "there are queries for ", queries.size(),
                 " sequences, but keys for ", size());
}

Tensor Sequences::rows(const Tensor& tensor, int64_t i) const {
  const auto [start, length] = spans[i];
  if (!table_.defined()) {
    return tensor.select(0, packed_ ? 0 : i).narrow(0, start, length);
  }
  const int64_t block_size = tensor.size(1);
  args_->require(block_size > 0 && length <= table_.size(1) * block_size, "the length ", length,
                 " in ", name_, " is out of range for ", table_.size(1), " blocks of ", block_size);
  const Tensor blocks = table_[i].narrow(0, 0, (length + block_size - 1) / block_size);
  if (length > 0) {
    for (const auto block : {blocks.min().item<int64_t>(), blocks.max().item<int64_t>()}) {
      args_->require(block >= 0 && block < tensor.size(0), "the block ", block, " of sequence ", i,
                     " is out of range for a cache of ", tensor.size(0), " blocks");
    }
  }
  const Tensor gathered = tensor.element_size() == 1
                              ? as_bits(tensor).index_select(0, blocks).view(tensor.scalar_type())
                              : tensor.index_select(0, blocks);
  return gathered.flatten(0, 1).narrow(0, 0, length);
}

Tensor Sequences::by_head(const Tensor& tensor, int64_t i, int64_t heads) const {
  const int64_t features = c10::multiply_integers(tensor.sizes().slice(2));
  return rows(tensor, i).reshape({1, length(i), heads, features / heads}).transpose(1, 2);
}

void Sequences::put(const Tensor& tensor, int64_t i, const Tensor& by_head) const {
  rows(tensor, i).copy_(by_head[0].transpose(0, 1));
}

Tensor pages_of(const op::Args& args, std::string_view name, int64_t heads, int64_t size) {
  const Tensor& cache = args.tensor(name);
  if ((cache.dim() == 3 && cache.size(2) == heads * size) ||
      (cache.dim() == 4 && cache.size(2) == heads && cache.size(3) == size)) {
    return cache;
  }
  args.require(cache.dim() == 4 && cache.size(3) * cache.element_size() == kNzBytes &&
                   cache.size(1) * cache.size(3) == heads * size,
               name, " must be [blocks, block size, ", heads, ", ", size,
               "] or that in NZ order, but has shape ", cache.sizes());
  return cache.transpose(1, 2);
}

Tensor pages_in_nz_order(const op::Args& args, std::string_view name) {
  const Tensor& cache = args.tensor(name);
  const int64_t width = kNzBytes / cache.element_size();
  args.require(cache.dim() == 4 && cache.size(2) == 1 && cache.size(3) % width == 0, name,
               " must be [blocks, block size, 1, a multiple of ", width, "], but has shape ",
               cache.sizes());
  return cache.view({cache.size(0), cache.size(3) / width, cache.size(1), width}).transpose(1, 2);
}

Tensor as_bits(const Tensor& tensor) {
  constexpr std::array kByWidth{at::kChar, at::kShort, at::kInt, at::kLong};
  const size_t exponent = std::countr_zero(tensor.itemsize());
  return exponent < kByWidth.size() ? tensor.view(kByWidth[exponent]) : tensor;
}

void store(const op::Args& args, const Tensor& pages, const Tensor& slots, const Tensor& rows) {
  std::vector<int64_t> shape = pages.sizes().slice(1).vec();
  const int64_t block_size = std::exchange(shape[0], slots.numel());
  args.require(rows.numel() == c10::multiply_integers(shape), "tokens of shape ", rows.sizes(),
               " do not fit ", slots.numel(), " slots of shape ", pages.sizes().slice(2));
  args.require(rows.dtype() == pages.dtype(), "a cache of ", pages.dtype(), " cannot hold ",
               rows.dtype());
  const Tensor used = slots.flatten().ge(0).nonzero().flatten();
  if (used.numel() == 0) {
    return;
  }
  const Tensor places = slots.flatten().index_select(0, used);
  const auto last = places.max().item<int64_t>();
  args.require(last < pages.size(0) * block_size, "the slot ", last,
               " is out of range for a cache of ", pages.size(0), " blocks of ", block_size);
  as_bits(pages).index_put_({places.floor_divide(block_size), places.remainder(block_size)},
                            as_bits(rows).reshape(shape).index_select(0, used));
}

}  // namespace npu_sim::npu::attention
