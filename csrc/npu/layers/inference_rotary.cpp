// The rotary embeddings of inference, with given cosines and sines or with a table of them.
#include <ATen/ExpandUtils.h>

#include "npu/arguments.h"
#include "npu/rotation.h"
#include "op/registry.h"
#include "rules/refusal.h"

namespace npu_sim::npu {
namespace {

using at::Tensor;

// Turns as many of the first features as `cos` has. The rest pass through.
Tensor embedded(Mode mode, const Tensor& x, const Tensor& cos, const Tensor& sin) {
  const auto parts = op::widened(x).tensor_split(at::IntArrayRef{cos.size(-1)}, -1);
  const Tensor turned = rotated(mode, parts[0]).mul_(sin).addcmul_(parts[0], cos);
  return at::cat({turned, parts[1]}, -1).to(x.scalar_type());
}

Mode named_mode(const op::Args& args, bool has_quarter) {
  const auto name = args["rotary_mode"].toOptional<std::string>().value_or("half");
  args.require(name == "half" || name == "interleave" || (has_quarter && name == "quarter"),
               "rotary_mode only support half", has_quarter ? ", quarter" : "",
               " or interleave, but got '", name, "'");
  if (name == "half") {
    return Mode::kHalf;
  }
  return name == "quarter" ? Mode::kQuarter : Mode::kInterleave;
}

op::Results query_and_key_shapes(const op::Args& args) {
  return {args.empty_like("query"), args.empty_like("key")};
}

op::Results interleave_rope(const op::Args& args) {
  require_dtype_of(args, "x", {"cos", "sin"});
  const Tensor& x = args.floats("x");
  const Tensor& cos = args.tensor("cos");
  args.require(x.dim() == 4 && cos.dim() == 4 && x.size(3) % 2 == 0 && cos.size(0) == x.size(0) &&
                   cos.size(1) == 1 && (cos.size(2) == 1 || cos.size(2) == x.size(2)) &&
                   cos.size(3) == x.size(3),
               "expected x [B, N, S, D] with an even D, and cos [B, 1, S or 1, D], but got ",
               x.sizes(), " and ", cos.sizes());
  const Tensor evens_first = x.unflatten(-1, {x.size(3) / 2, 2}).mT().flatten(-2);
  return {embedded(Mode::kHalf, evens_first, cos, args.shaped("sin", cos.sizes()))};
}

op::Results apply_rotary_pos_emb(const op::Args& args) {
  require_dtype_of(args, "query", {"key", "cos", "sin"});
  const Mode mode = named_mode(args, /*has_quarter=*/true);
  const Tensor& query = args.floats("query");
  const Tensor& key = args.tensor("key");
  const Tensor& cos = args.tensor("cos");
  const Tensor& sin = args.shaped("sin", cos.sizes());

  // As in torch_npu, a layout of any other name is BSND.
  const std::string& layout = args["layout"].toStringRef();
  const int64_t rank = layout == "TND" ? 3 : 4;
  const int64_t head_axis = layout == "BNSD" ? 1 : rank - 2;
  args.require(query.dim() == rank && key.dim() == rank && cos.dim() == rank, "the layout ", layout,
               " needs ", rank, " dimensions");
  const auto one_head = [&](const Tensor& x) {
    at::DimVector shape(x.sizes());
    shape[head_axis] = 1;
    return shape;
  };
  at::DimVector turned = one_head(query);
  args.require(one_head(key) == turned, "query and key may differ only in their heads, but got ",
               query.sizes(), " and ", key.sizes());
  turned.back() = std::min(turned.back(), cos.size(-1));
  const int64_t parts = mode == Mode::kQuarter ? 4 : 2;
  args.require(at::is_expandable_to(cos.sizes(), turned) && cos.size(-1) % parts == 0,
               "cos must have one head and a last dimension that is a multiple of ", parts,
               ", and fit query's ", query.sizes(), ", but has the shape ", cos.sizes());
  rules::check(args, "plain_form", mode == Mode::kHalf && layout != "BNSD" && layout != "SBND",
               "only the mode half and the layouts BSND and TND are supported.");
  rules::check(args, "plain_form", cos.sizes() == at::IntArrayRef(one_head(query)),
               "all inputs must be equal in every dimension but the heads.");
  rules::check(args, "head_size", query.size(-1) == 128, "last dims is not 128.");
  rules::check(args, "two_head_sizes", query.size(-1) == 64 || query.size(-1) == 128,
               "the last dimension must be 64 or 128.");
  const Tensor new_key = embedded(mode, key, cos, sin);
  return {query.copy_(embedded(mode, query, cos, sin)), key.copy_(new_key)};
}

// For each frequency, the row of `positions` that it uses.
std::vector<int64_t> position_rows(const op::Args& args, const std::vector<int64_t>& sections,
                                   int64_t frequencies) {
  const auto cache_mode = args["cache_mode"].toOptional<std::string>().value_or("default");
  args.require(cache_mode == "default" || cache_mode == "interleave",
               "cache_mode only support default or interleave, but got '", cache_mode, "'");
  const bool interleaved = cache_mode == "interleave" && sections.size() > 1;
  args.require(!interleaved || sections.size() == 3, "cache_mode interleave needs three sections");
  std::vector<int64_t> rows;
  for (int64_t row = 0; const int64_t size : sections) {
    args.require(size >= 0 && size <= frequencies, "mrope_section has the size ", size);
    rows.insert(rows.end(), size, row++);
  }
  args.require(std::ssize(rows) == frequencies, "mrope_section must add up to ", frequencies,
               ", half the width of cos_sin_cache");
  for (int64_t i = 0; interleaved && i < frequencies; ++i) {
    rows[i] = i < 3 * sections[i % 3] ? i % 3 : 0;
  }
  return rows;
}

const Tensor& checked_cache(const op::Args& args) {
  const Tensor& cache = args.floats("cos_sin_cache");
  args.require(cache.dim() == 2 && cache.size(1) > 0 && cache.size(1) % 2 == 0 &&
                   cache.size(1) <= args.integer("head_size"),
               "cos_sin_cache must be 2-D with an even width of at most head_size, but got ",
               cache.sizes());
  return cache;
}

// The cosines and sines of each token, as [T, 2, frequencies].
Tensor looked_up(const op::Args& args) {
  const Tensor& cache = checked_cache(args);
  const Tensor& positions = args.tensor("positions");
  const int64_t frequencies = cache.size(1) / 2;
  auto sections =
      args["mrope_section"].toOptional<std::vector<int64_t>>().value_or(std::vector<int64_t>());
  const bool plain = std::ranges::all_of(sections, [](int64_t size) { return size == 0; });
  if (plain) {
    sections = {frequencies};
  }
  const int64_t tokens = args.tensor("query").size(0);
  const auto shape = plain ? at::DimVector{tokens} : at::DimVector{std::ssize(sections), tokens};
  args.require(positions.sizes() == at::IntArrayRef(shape) &&
                   (positions.scalar_type() == at::kInt || positions.scalar_type() == at::kLong),
               "positions must be int32 or int64 of the shape ", at::IntArrayRef(shape),
               ", but is ", positions.dtype(), " of ", positions.sizes());
  args.require(positions.ge(0).logical_and_(positions.lt(cache.size(0))).all().item<bool>(),
               "a position is out of range for the ", cache.size(0), " rows of cos_sin_cache");
  const auto rows = positions.to(at::kLong).reshape({std::ssize(sections), tokens}).unbind();
  std::vector<Tensor> columns;
  for (const int64_t row : position_rows(args, sections, frequencies)) {
    columns.push_back(rows[row]);
  }
  return cache.unflatten(1, {2, frequencies})
      .gather(0, at::stack(columns, 1).unsqueeze(1).expand({tokens, 2, frequencies}));
}

// Turns every head of the query and the key by its token's cosines and sines.
op::Results embed_heads(const op::Args& args, Mode mode, const Tensor& halves) {
  const Tensor both =
      mode == Mode::kHalf ? halves.repeat({1, 1, 2}) : halves.repeat_interleave(2, 2);
  const int64_t head = args.integer("head_size");
  const auto embed = [&](const char* name) {
    const Tensor& x = args.floats(name);
    args.require(x.dim() >= 2 && x.size(0) == both.size(0) && x.size(-1) % head == 0, name,
                 " must be [", both.size(0), " tokens, heads * ", head, "], but has the shape ",
                 x.sizes());
    const Tensor heads = x.unflatten(-1, {x.size(-1) / head, head}).flatten(1, -2);
    return embedded(mode, heads, both.narrow(1, 0, 1), both.narrow(1, 1, 1)).reshape(x.sizes());
  };
  return {embed("query"), embed("key")};
}

op::Results mrope(const op::Args& args) {
  require_dtype_of(args, "query", {"key", "cos_sin_cache"});
  of_rank(args, "query", 2);
  of_rank(args, "key", 2);
  return embed_heads(args, named_mode(args, /*has_quarter=*/false), looked_up(args));
}

op::Results rotary_embedding_in_place(const op::Args& args) {
  require_dtype_of(args, "query", {"key"});
  const Tensor& cache = checked_cache(args);
  const Tensor positions = within(args, "positions", integers(args, "positions"), 0, cache.size(0));
  const op::Results turned =
      embed_heads(args, args.flag("is_neox_style") ? Mode::kHalf : Mode::kInterleave,
                  cache.index_select(0, positions.flatten()).unflatten(1, {2, cache.size(1) / 2}));
  args.tensor("query").copy_(turned[0].toTensor());
  args.tensor("key").copy_(turned[1].toTensor());
  return {};
}

const op::Kernels kInferenceRotaryKernels{
    {"npu::npu_interleave_rope", interleave_rope, like_first},
    {"npu::npu_apply_rotary_pos_emb", apply_rotary_pos_emb, query_and_key_shapes},
    {"npu::npu_mrope", mrope, query_and_key_shapes},
    {"atb::_npu_rotary_embedding", rotary_embedding_in_place, no_results},
};

}  // namespace
}  // namespace npu_sim::npu
