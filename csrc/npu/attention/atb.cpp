// The attention of the ATB library. Queries are always packed, and masks are added to the scores.
#include <ATen/ops/stack.h>

#include "npu/attention/sequences.h"

namespace npu_sim::npu::attention {
namespace {

// Self-attention's values of mask_type come first.
enum class Mask : uint8_t {
  kNone,
  kPlain,
  kAlibi,
  kCausal,  // The tensor is a small triangle that stands for one of any size.
  kCausalAlibi,
  kCausalAlibiRoot,
  kByToken,  // It has a row for each of the packed queries.
};

constexpr int64_t kLeftAlignedAlibi = 6;  // Self-attention's next mask_type.
constexpr int64_t kPagedCausal = 5;       // Paged attention's mask_type for Mask::kCausal.
constexpr int64_t kOnlineInt8 = 3;        // A value of quant_type.
constexpr int64_t kNzWidth = 16;

// A plain bf16 mask holds ones, which the chip multiplies by this.
constexpr double kBfloat16MaskFactor = -3e38;

// A call's tensors, in the form that Sequences takes.
struct Call {
  explicit Call(const op::Args& given)
      : args(given),
        heads(integer_among(args, {"num_heads", "q_headnum", "head_num"})),
        key_heads(integer_among(args, {"num_kv_heads", "kv_headnum", "kv_head_num"})),
        scale(args.real(name_among(args, {"scale_value", "qk_scale"}))) {
    key_heads = key_heads == 0 ? heads : key_heads;
    args.require(heads > 0 && key_heads > 0 && heads % key_heads == 0, "the ", heads,
                 " query heads must be a positive multiple of the ", key_heads, " key heads");
    query = packed(name_among(args, {"query", "q_nope"}), heads);
    if (!name_among(args, {"q_rope"}).empty()) {
      query_rope = packed("q_rope", heads);
      args.require(query_rope.size(1) == tokens(), "q_nope and q_rope must have the same tokens");
    }
    // kernel_type trades accuracy for speed, and ours are all accurate.
    args.ignore({"kernel_type"});
  }

  [[nodiscard]] int64_t tokens() const { return query.size(1); }

  [[nodiscard]] Tensor packed(std::string_view name, int64_t count) const {
    return as_bsnd(args, name, args.tensor(name).dim() == 2 ? "TH" : "TND", count);
  }

  // The values' head size is known from `out`, if there is one.
  void take_caches(std::string_view keys, std::string_view values) {
    args.require(args.tensor(values).defined(), values, " must be a tensor, not None");
    const Tensor out = tensor_among(args, {"out"});
    key = pages_of(args, keys, key_heads, query.size(3));
    value =
        pages_of(args, values, key_heads, (out.defined() ? packed("out", heads) : query).size(3));
  }

  void take_mask(Mask kind) {
    mask_kind = kind;
    args.ignore({"mask", "slopes"});
    if (kind == Mask::kCausalAlibi || kind == Mask::kCausalAlibiRoot) {
      mask = args.shaped("slopes", {heads}).view({heads, 1, 1});
    } else if (kind != Mask::kNone && kind != Mask::kCausal) {
      mask = args.floats("mask");
      args.require(mask.dim() >= 2 && mask.dim() <= 4,
                   "mask must have 2 to 4 dimensions, but has shape ", mask.sizes());
      // The 310P takes it in NZ order.
      if (kind != Mask::kAlibi && mask.dim() == 4 && mask.size(3) == kNzWidth) {
        mask = mask.transpose(1, 2).flatten(2);
      }
      mask = mask.dim() == 2 ? mask.unsqueeze(0) : mask;
      mask = mask.dim() == 3 ? mask.unsqueeze(kind == Mask::kAlibi ? 0 : 1) : mask;
    }
  }

  [[nodiscard]] Sequences counted(std::string_view lengths) const {
    return Sequences::from_counts(args, lengths, listed(args, lengths), tokens());
  }

  // One query in each sequence.
  [[nodiscard]] Sequences decoding() const {
    return Sequences::from_counts(args, "query", std::vector<int64_t>(tokens(), 1), tokens());
  }

  [[nodiscard]] Sequences cached(const Sequences& queries) const {
    return Sequences::paged(args, name_among(args, {"context_lens", "kv_seqlen"}), queries.size(),
                            name_among(args, {"block_table", "block_tables"}));
  }

  void apply_mask(Operands& block, Span rows, int64_t i, Span queries) const {
    const int64_t keys = block.k.size(2);
    if (mask_kind >= Mask::kCausal && mask_kind <= Mask::kCausalAlibiRoot) {
      block.hidden =
          Window::of_mode(causal_mode, {}, queries.length, keys).outside(query, rows, keys);
      if (mask.defined()) {
        block.bias = mask.mul(distances(query, rows, keys, keys - queries.length,
                                        mask_kind == Mask::kCausalAlibiRoot));
      }
    } else if (mask.defined()) {
      const int64_t top = mask_kind == Mask::kByToken ? queries.start : 0;
      args.require((mask.size(0) == 1 || mask.size(0) > i) &&
                       (mask.size(1) == 1 || mask.size(1) == heads) &&
                       mask.size(2) >= top + queries.length && mask.size(3) >= keys,
                   "mask of shape ", args.tensor("mask").sizes(), " does not cover sequence ", i,
                   ", with ", queries.length, " queries and ", keys, " keys");
      block.bias =
          Span{i, 1}.of(mask, 0).narrow(2, top + rows.start, rows.length).narrow(3, 0, keys);
      if (mask_kind == Mask::kPlain && mask.scalar_type() == at::kBFloat16) {
        block.bias = op::widened(block.bias).mul_(kBfloat16MaskFactor);
      }
    }
  }

  // The results are [tokens, heads, size], in fp32.
  [[nodiscard]] Attended run(const Sequences& queries, const Sequences& keys) const {
    keys.require_size_of(queries);
    const auto size_of = [&](const Tensor& tensor) {
      return c10::multiply_integers(tensor.sizes().slice(2)) / key_heads;
    };
    const auto fits = [&](const Tensor& other, const Tensor& like) {
      return other.sizes().slice(0, 2) == key.sizes().slice(0, 2) && other.dtype() == like.dtype();
    };
    args.require(size_of(key) == query.size(3) && fits(key, query) && fits(value, query) &&
                     (!key_rope.defined() ||
                      (size_of(key_rope) == query_rope.size(3) && fits(key_rope, query_rope))),
                 "keys and values must have the same tokens and the query's dtype, and keys must "
                 "have its head size, but got keys of ",
                 key.dtype(), " ", key.sizes(), ", values of ", value.dtype(), " ", value.sizes(),
                 " and a query of ", query.dtype(), " ", query.sizes());
    args.require_simulated(query.is_floating_point() || query_scales.defined(),
                           "a quantised query");
    const auto zeros = [&](int64_t size) {
      return query.new_zeros({1, tokens(), heads, size}, at::kFloat);
    };
    const Attended all{zeros(size_of(value)), {zeros(1), zeros(1)}};
    for (int64_t i = 0; i < queries.size(); ++i) {
      Operands sequence{.q = queries.by_head(query, i, heads).to(at::kFloat),
                        .k = keys.by_head(key, i, key_heads).to(at::kFloat),
                        .v = keys.by_head(value, i, key_heads).to(at::kFloat),
                        .scale = scale,
                        .has_int8_weights = query_scales.defined()};
      if (query_scales.defined()) {
        sequence.q.mul_(query_scales);
      }
      if (key_rope.defined()) {
        sequence.append_rope(queries.by_head(query_rope, i, heads),
                             keys.by_head(key_rope, i, key_heads));
      }
      const Attended own = attend(sequence, [&](Operands& block, Span rows) {
        apply_mask(block, rows, i, queries.spans[i]);
      });
      queries.put(all.output, i, own.output);
      queries.put(all.statistics.max, i, own.statistics.max);
      queries.put(all.statistics.sum, i, own.statistics.sum);
    }
    return {all.output[0], {all.statistics.max[0], all.statistics.sum[0]}};
  }

  [[nodiscard]] op::Results run_paged(const Sequences& queries) const {
    return {run(queries, cached(queries)).output.to(query.scalar_type())};
  }

  const op::Args& args;
  int64_t heads;
  int64_t key_heads;
  double scale;
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor query_rope;
  Tensor key_rope;
  Tensor query_scales;  // For int8.
  Tensor mask;
  Mask mask_kind = Mask::kNone;
  int64_t causal_mode = kCausalFromBottomRight;
};

Mask numbered_mask(const op::Args& args, Mask otherwise, Mask first, Mask last) {
  const int64_t type = integer_among(args, {"mask_type"}, static_cast<int64_t>(otherwise));
  args.require_simulated(type != kLeftAlignedAlibi || first != Mask::kPlain, "mask_type=6");
  args.require(type >= static_cast<int64_t>(first) && type <= static_cast<int64_t>(last),
               "mask_type must be ", static_cast<int>(first), " to ", static_cast<int>(last),
               ", but got ", type);
  return static_cast<Mask>(type);
}

op::Results prefill(const op::Args& args, Mask kind) {
  Call call(args);
  call.key = call.packed("key", call.key_heads);
  call.value = call.packed("value", call.key_heads);
  call.take_mask(kind);
  const auto keys =
      Sequences::from_counts(args, "seq_len", listed(args, "seq_len"), call.key.size(1));
  return {args.like("query", call.run(call.counted("seq_len"), keys).output)};
}

op::Results flash(const op::Args& args) {
  return prefill(args, numbered_mask(args, Mask::kPlain, Mask::kPlain, Mask::kCausalAlibiRoot));
}

op::Results flash_causal(const op::Args& args) {
  return prefill(args, numbered_mask(args, Mask::kCausal, Mask::kCausal, Mask::kCausal));
}

op::Results flash_unmasked(const op::Args& args) {
  const int64_t type = integer_among(args, {"kernel_type"});
  args.require(type == 0 || type == 2, "kernel_type must be 0 or 2, but got ", type);
  return prefill(args, Mask::kNone);
}

// Sequences of any length, whose keys are all in the cache.
op::Results extend(const op::Args& args, Mask kind) {
  Call call(args);
  call.take_caches(name_among(args, {"key_cache", "key"}),
                   name_among(args, {"value_cache", "value"}));
  call.take_mask(kind);
  return call.run_paged(call.counted(name_among(args, {"seq_len", "seqlen"})));
}

op::Results flash_after_prefix(const op::Args& args) {
  return extend(args, numbered_mask(args, Mask::kCausal, Mask::kCausal, Mask::kCausalAlibiRoot));
}

op::Results prefix_encoder(const op::Args& args) {
  // "sort" is the vendor's spelling.
  const std::string type = choice(args, "mask_type",
                                  {"mask_type_causal_mask", "mask_type_norm_compress",
                                   "mask_type_alibi_compress", "mask_type_alibi_compress_sort"});
  if (type.starts_with("mask_type_alibi")) {
    return extend(args, type.ends_with("sort") ? Mask::kCausalAlibiRoot : Mask::kCausalAlibi);
  }
  return extend(args, Mask::kCausal);
}

op::Results split_fuse(const op::Args& args) { return extend(args, Mask::kByToken); }

op::Results split_fuse_causal(const op::Args& args) {
  const int64_t type = integer_among(args, {"mask_type"}, kPagedCausal);
  args.require(type == kPagedCausal, "mask_type must be 5, but got ", type);
  return extend(args, Mask::kCausal);
}

op::Results decode(const op::Args& args) {
  const int64_t type = integer_among(args, {"mask_type"});
  args.require(type == 0 || type == static_cast<int64_t>(Mask::kAlibi),
               "mask_type must be 0 or 2, but got ", type);
  Call call(args);
  call.take_caches("key_cache", "value_cache");
  call.take_mask(static_cast<Mask>(type));
  return call.run_paged(call.decoding());
}

op::Results decode_int8(const op::Args& args) {
  const int64_t type = args.integer("quant_type");
  args.require_simulated(type == kOnlineInt8, c10::str("quant_type=", type));
  Call call(args);
  args.require(call.query.scalar_type() == at::kChar, "query must be int8, but got ",
               call.query.dtype());
  call.take_caches("key_cache", "value_cache");
  call.query_scales = args.shaped("k_descale", {call.heads}).view({-1, 1, 1});
  const Sequences queries = call.decoding();
  const Tensor output = call.run(queries, call.cached(queries)).output;
  return {output.mul_(args.shaped("v_descale", {call.heads}).unsqueeze(1))
              .to(args.floats("out").scalar_type())};
}

// The values are the first features of the keys.
op::Results decode_joined_latent(const op::Args& args) {
  Call call(args);
  const int64_t size = args.integer("mla_vheadsize");
  args.require(size > 0 && size <= call.query.size(3), "mla_vheadsize must be 1 to ",
               call.query.size(3), ", but got ", size);
  call.value = call.key = pages_of(args, "key_cache", call.key_heads, call.query.size(3));
  return {call.run_paged(call.decoding())[0].toTensor().narrow(-1, 0, size)};
}

bool gives_lse(const op::Args& args) {
  return choice(args, "calc_type", {"calc_type_undefined", "calc_type_spec", "calc_type_ring"}) ==
         "calc_type_ring";
}

op::Results latent_shapes(const op::Args& args) {
  const Tensor& rope = args.tensor("q_rope");
  const Tensor& query = args.tensor("q_nope");
  op::Results results{rope.new_empty_symint(query.sym_sizes())};
  if (const bool wanted = gives_lse(args); args.op.returned.size() > 1) {
    results.emplace_back(wanted ? rope.new_empty_symint({query.sym_size(0), query.sym_size(1), 1})
                                : Tensor());
  }
  return results;
}

op::Results latent(const op::Args& args) {
  const std::string mask =
      choice(args, "mask_type", {"undefined", "mask_type_spec", "mask_type_free"});
  args.require_simulated(mask == "undefined", "mask_type=" + mask);
  args.require_simulated(
      choice(args, "cache_mode", {"krope_ctkv", "nzcache", "int8_nzcache"}) != "int8_nzcache",
      "cache_mode=int8_nzcache");
  args.require(args.floats("q_nope").dim() == 3, "q_nope must be [T, N, D], but has shape ",
               args.tensor("q_nope").sizes());
  Call call(args);
  call.take_caches("ctkv", "ctkv");
  call.key_rope = pages_of(args, "k_rope", call.key_heads, call.query_rope.size(3));
  const Sequences queries =
      listed(args, "qseqlen").empty() ? call.decoding() : call.counted("qseqlen");
  const auto [output, statistics] = call.run(queries, call.cached(queries));
  op::Results results = latent_shapes(args);
  results[0].toTensor().copy_(output);
  if (results.size() > 1 && gives_lse(args)) {
    // A row with no keys must stay finite in 16 bits, and weigh nothing when merged.
    results[1].toTensor().copy_(statistics.log_sum_exp().masked_fill_(
        statistics.sum.eq(0), std::numeric_limits<at::Half>::lowest()));
  }
  return results;
}

op::Results ring_shapes(const op::Args& args) {
  const Tensor& query = args.tensor("q_nope");
  const int64_t heads = args.integer("head_num");
  return {query.new_empty_symint({query.sym_size(0), heads, args.tensor("value").sym_size(-1)}),
          query.new_empty_symint({heads, query.sym_size(0)}, at::kFloat)};
}

// `seqlen` is [B], or [2, B] for queries and then keys.
op::Results ring(const op::Args& args) {
  Call call(args);
  choice(args, "input_layout", {"type_bsnd"});
  choice(args, "kernel_type", {"kernel_type_high_precision", "kernel_type_default"});
  call.key = call.packed("k_nope", call.key_heads);
  call.key_rope = call.packed("k_rope", call.key_heads);
  call.value = call.packed("value", call.key_heads);
  call.take_mask(choice(args, "mask_type", {"no_mask", "mask_type_triu"}) == "no_mask"
                     ? Mask::kNone
                     : Mask::kCausal);
  call.causal_mode = kCausalFromTopLeft;
  const Tensor& given = args.tensor("seqlen");
  args.require(given.dim() == 1 || (given.dim() == 2 && given.size(0) == 2),
               "seqlen must be [B] or [2, B], but has shape ", given.sizes());
  const std::vector<int64_t> both = listed(args, "seqlen");
  const at::IntArrayRef lengths(both);
  const size_t batch = given.size(-1);
  Attended all = call.run(
      Sequences::from_counts(args, "seqlen", lengths.slice(0, batch), call.tokens()),
      Sequences::from_counts(args, "seqlen", lengths.slice(both.size() - batch), call.key.size(1)));
  args.ignore({"pre_out", "prev_lse"});
  if (choice(args, "calc_type", {"calc_type_first_ring", "calc_type_default"}) ==
      "calc_type_default") {
    const Tensor earlier = op::widened(args.shaped("pre_out", all.output.sizes()));
    const Tensor lse =
        op::widened(args.shaped("prev_lse", {call.heads, call.tokens()})).t().unsqueeze(-1);
    const Merge both_rings({at::stack({lse, all.statistics.max}),
                            at::stack({lse.new_ones(lse.sizes()), all.statistics.sum})});
    all = {both_rings.of(at::stack({earlier, all.output})), both_rings.statistics};
  }
  return {args.like("q_nope", all.output), all.statistics.log_sum_exp().squeeze(-1).t()};
}

op::Results shaped_as_query(const op::Args& args) {
  return {prefix_encoder(args)[0].toTensor().reshape(args.tensor("query").sizes())};
}

const op::Kernels kAtbKernels{
    {"atb::_npu_flash_attention", delivering<flash>, written_arguments},
    {"atb::_npu_flash_attention_v2", delivering<flash>, written_arguments},
    {"atb::_npu_flash_attention_v3", delivering<flash_causal>, written_arguments},
    {"atb::_npu_flash_attention_unpad", delivering<flash_unmasked>, written_arguments},
    {"atb::_npu_flash_attention_unpad_v2", delivering<flash_unmasked>, written_arguments},
    {"atb::_npu_flash_attention_qlens", delivering<flash_after_prefix>, written_arguments},
    {"atb::_npu_flash_attention_prefix_v2", delivering<flash_after_prefix>, written_arguments},
    {"atb::npu_self_attention_prefix_encoder", delivering<shaped_as_query>, delivering<like_first>},
    {"atb::_npu_paged_attention", delivering<decode>, written_arguments},
    {"atb::_npu_paged_attention_v2", delivering<decode>, written_arguments},
    {"atb::_npu_paged_attention_quant", delivering<decode_int8>, written_arguments},
    {"atb::_npu_paged_attention_mla", delivering<decode_joined_latent>, written_arguments},
    {"atb::_npu_paged_attention_splitfuse", delivering<split_fuse>, written_arguments},
    {"atb::_npu_paged_attention_splitfuse_v2", delivering<split_fuse_causal>, written_arguments},
    {"atb::_npu_paged_attention_get_workspace", workspace, workspace},
    {"atb::_npu_paged_attention_v2_get_workspace", workspace, workspace},
    {"atb::npu_multi_head_latent_attention", delivering<latent>, delivering<latent_shapes>},
    {"atb::_npu_multi_head_latent_attention_get_workspace", workspace, workspace},
    {"atb::npu_ring_mla", delivering<ring>, delivering<ring_shapes>},
};

}  // namespace
}  // namespace npu_sim::npu::attention
