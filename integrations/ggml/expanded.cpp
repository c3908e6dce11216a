#include "expanded.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "attention.hpp"

namespace latenta_ggml {
namespace {

/// So many heads and keys are in flight. With DeepSeek's widths they take 19 MiB.
constexpr Index kHeads = 8;
constexpr Index kKeys = 1024;

static_assert(2 * kFewTokens * kHeads <= kKeys, "Their latent queries and results share a buffer");

/// The float32 buffers of the heads, keys and tokens that are in flight.
struct Buffers {
  explicit Buffers(const Widths& w) {
    const std::array<std::pair<Rows*, std::array<Index, 3>>, 9> shapes{{
        {&key_weights, {kHeads, w.latent, w.nope}},
        {&value_weights, {kHeads, w.value, w.latent}},
        {&latents, {1, kKeys, w.latent}},
        {&ropes, {1, kKeys, w.rope}},
        {&keys, {kHeads, kKeys, w.nope}},
        {&values, {kHeads, kKeys, w.value}},
        {&out, {kHeads, kTokens, w.value}},
        {&lse, {1, kTokens, kHeads}},
        {&total_lse, {1, kTokens, kHeads}},
    }};
    Index bytes = 0;
    for (const auto& [rows, shape] : shapes) bytes += 4 * shape[0] * shape[1] * shape[2];
    thread_local Buffer memory;
    auto* next = static_cast<std::byte*>(memory.take(bytes));
    for (const auto& [rows, shape] : shapes) {
      const auto [heads, tokens, width] = shape;
      *rows = {next, GGML_TYPE_F32, width, {tokens, 4 * width}, {heads, 4 * width * tokens}};
      next += heads * rows->heads.bytes;
    }
  }

  Rows key_weights, value_weights;
  Rows latents, ropes;
  Rows keys, values;
  Rows out, lse;  ///< The state over one chunk of keys
  Rows total_lse;
};

/// Attention for a few heads.
class HeadPass {
 public:
  HeadPass(const Pattern& pattern, const Visibility& visibility, Index first_head, Team& team)
      : node_(*pattern.attention),
        widths_(pattern),
        buffers_(widths_),
        visibility_(visibility),
        team_(team),
        first_head_(first_head),
        heads_(std::min(kHeads, node_.q.heads.size - first_head)) {
    dequantise(*pattern.absorb->src[0], buffers_.key_weights);
    dequantise(*pattern.project->src[0], buffers_.value_weights);
  }

  void run(const Block& block) const {
    if (block.stays_absorbed) return run_absorbed(block);
    run_expanded(block);
  }

 private:
  void run_absorbed(const Block& block) const {
    const Index row = 4 * widths_.latent;
    const auto latents = [&](Index first_token) {
      return view(buffers_.latents.at(first_token * kHeads), LATENTA_DTYPE_FLOAT32,
                  {{block.tokens, kHeads * row}, {heads_, row}}, widths_.latent);
    };
    const std::array<std::int32_t, 2> offsets{0, static_cast<std::int32_t>(block.tokens)};
    const Index width = visibility_.width;
    auto segment = initialised(latenta_segment_init);
    segment.cache = paged_cache(node_.k, visibility_.paging, widths_.rope);
    segment.block_table =
        view(&visibility_.table[block.sequence * width], LATENTA_DTYPE_INT32, {Axis{}}, width);
    segment.seq_lens = view(std::span(visibility_.lengths).subspan(block.sequence, 1));
    segment.cu_seqlens_q = view(offsets);
    segment.first_visible =
        view(std::span(visibility_.first).subspan(block.first_token, block.tokens));
    segment.visible = view(std::span(visibility_.end).subspan(block.first_token, block.tokens));

    latenta_attention_args args = arguments_for(block, segment);
    multiply(args.q, buffers_.key_weights, true, latents(0));
    args.q = latents(0);
    args.sink = node_.sink(first_head_, heads_);
    args.out = latents(kFewTokens);
    check(latenta_attention(&args, team_.context()));
    multiply(args.out, buffers_.value_weights, true, values_of(block));
  }

  /// Merges the states over each chunk of keys into the node's result.
  void run_expanded(const Block& block) const {
    const std::array outs{values_of(block), part(buffers_.out, block.tokens)};
    const std::array lses{lse_of(buffers_.total_lse, block), lse_of(buffers_.lse, block)};
    std::fill_n(reinterpret_cast<float*>(buffers_.total_lse.data), block.tokens * kHeads,
                -std::numeric_limits<float>::infinity());
    for (Index key = block.first_key; key < block.end_key; key += kKeys) {
      const Index keys = std::min(kKeys, block.end_key - key);
      read_keys(block, key, keys);
      const latenta_tensor latents =
          view(buffers_.latents.data, LATENTA_DTYPE_FLOAT32,
               {{keys, buffers_.latents.tokens.bytes}, {heads_, 0}}, widths_.latent);
      multiply(latents, buffers_.key_weights, false, part(buffers_.keys, keys));
      multiply(latents, buffers_.value_weights, true, part(buffers_.values, keys));
      attend(block, key, keys, outs[1], lses[1]);

      auto merge = initialised(latenta_merge_states_args_init);
      merge.outs = {outs.data(), 2};
      merge.lses = {lses.data(), 2};
      merge.out = outs[0];
      merge.lse = lses[0];
      if (key + keys == block.end_key) merge.sink = node_.sink(first_head_, heads_);
      check(latenta_merge_states(&merge, team_.context()));
    }
  }

  [[nodiscard]] Rows own(const Rows& rows, const Block& block) const {
    return rows.joined()
        .narrow(&Rows::tokens, block.first_token, block.tokens)
        .narrow(&Rows::heads, first_head_, heads_);
  }

  [[nodiscard]] latenta_tensor values_of(const Block& block) const {
    return own(node_.out, block).channels(0, widths_.value).tensor();
  }

  /// Returns the arguments that both forms share. Their `q` is q_nope.
  [[nodiscard]] latenta_attention_args arguments_for(const Block& block,
                                                     latenta_segment& segment) const {
    segment.causal = false;
    latenta_attention_args args = node_.options();
    args.segments = {&segment, 1};
    const Rows q = own(node_.q, block);
    args.q = q.channels(0, widths_.nope).tensor();
    if (widths_.rope > 0) args.q_rope = q.channels(widths_.latent, widths_.rope).tensor();
    return args;
  }

  /// Returns the start of a buffer as [rows, heads, width].
  [[nodiscard]] latenta_tensor part(const Rows& buffer, Index rows) const {
    return buffer.narrow(&Rows::tokens, 0, rows).narrow(&Rows::heads, 0, heads_).tensor();
  }

  static latenta_tensor matrix(const Rows& buffer, Index rows, Index width) {
    return view(buffer.data, LATENTA_DTYPE_FLOAT32, {{rows, buffer.tokens.bytes}}, width);
  }

  [[nodiscard]] latenta_tensor lse_of(const Rows& buffer, const Block& block) const {
    return matrix(buffer, block.tokens, heads_);
  }

  void dequantise(const ggml_tensor& weight, const Rows& target) const {
    const Rows source = Rows::tokens_first(weight).narrow(&Rows::heads, first_head_, heads_);
    const ggml_to_float_t to_float = ggml_get_type_traits(weight.type)->to_float;
    const Index size = source.tokens.size * source.width;
    team_.for_each(heads_, size, [&](Index head, int /*thread*/) {
      auto* floats = reinterpret_cast<float*>(target.at(0, head));
      if (weight.type != GGML_TYPE_F32) return to_float(source.at(0, head), floats, size);
      std::memcpy(floats, source.at(0, head), 4 * size);
    });
  }

  void read_keys(const Block& block, Index first, Index keys) const {
    const std::int32_t* pages = &visibility_.table[block.sequence * visibility_.width];
    std::array<std::int32_t, kKeys> slots;
    for (Index i = 0; i < keys; ++i) {
      slots[i] = visibility_.paging == Paging::kRows
                     ? pages[first + i]
                     : static_cast<std::int32_t>(pages[0] * node_.k.tokens.size + first + i);
    }
    auto args = initialised(latenta_read_cache_args_init);
    args.cache = paged_cache(node_.k, visibility_.paging, widths_.rope);
    args.slots = view(std::span(slots).first(keys));
    args.latent = matrix(buffers_.latents, keys, widths_.latent);
    args.rope = matrix(buffers_.ropes, keys, widths_.rope);
    check(latenta_read_cache(&args, team_.context()));
  }

  /// Multiplies each head's rows by its weight, or by that weight's transpose.
  void multiply(const latenta_tensor& rows, const Rows& weights, bool is_transposed,
                const latenta_tensor& out) const {
    auto args = initialised(latenta_bmm_transpose_args_init);
    args.a = rows;
    args.b = view(weights.data, LATENTA_DTYPE_FLOAT32,
                  {{heads_, weights.heads.bytes}, weights.tokens}, weights.width);
    if (is_transposed) {
      std::swap(args.b.shape[1], args.b.shape[2]);
      std::swap(args.b.strides[1], args.b.strides[2]);
    }
    args.out = out;
    check(latenta_bmm_transpose(&args, team_.context()));
  }

  void attend(const Block& block, Index first_key, Index keys, const latenta_tensor& out,
              const latenta_tensor& lse) const {
    std::array<std::int32_t, kTokens> first;
    std::array<std::int32_t, kTokens> end;
    const auto in_chunk = [&](Index key) {
      return static_cast<std::int32_t>(std::clamp<Index>(key - first_key, 0, keys));
    };
    for (Index i = 0; i < block.tokens; ++i) {
      first[i] = in_chunk(visibility_.first[block.first_token + i]);
      end[i] = in_chunk(visibility_.end[block.first_token + i]);
    }
    const std::array<std::int32_t, 2> token_offsets{0, static_cast<std::int32_t>(block.tokens)};
    const std::array<std::int32_t, 2> key_offsets{0, static_cast<std::int32_t>(keys)};

    auto segment = initialised(latenta_segment_init);
    segment.k = part(buffers_.keys, keys);
    segment.v = part(buffers_.values, keys);
    segment.cu_seqlens_q = view(token_offsets);
    segment.cu_seqlens_k = view(key_offsets);
    segment.first_visible = view(std::span(first).first(block.tokens));
    segment.visible = view(std::span(end).first(block.tokens));
    if (widths_.rope > 0) segment.k_rope = buffers_.ropes.narrow(&Rows::tokens, 0, keys).tensor();
    latenta_attention_args args = arguments_for(block, segment);
    args.out = out;
    args.lse = lse;
    check(latenta_attention(&args, team_.context()));
  }

  Attention node_;
  Widths widths_;
  Buffers buffers_;
  const Visibility& visibility_;
  Team& team_;
  Index first_head_;
  Index heads_;
};

}  // namespace

void reserve_buffers(const Widths& widths) { static_cast<void>(Buffers(widths)); }

void attend_expanded(const Pattern& pattern, const Visibility& visibility,
                     std::span<const Block> blocks, Team& team) {
  for (Index head = 0; head < pattern.absorb->ne[2]; head += kHeads) {
    const HeadPass pass(pattern, visibility, head, team);
    for (const Block& block : blocks) pass.run(block);
  }
}

}  // namespace latenta_ggml
