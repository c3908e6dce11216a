#include "expanded.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <string_view>

#include "attention.hpp"
#include "report.hpp"

namespace latenta_ggml {
namespace {

/// So many heads, keys and tokens are in flight. With DeepSeek's widths they take 19 MiB.
constexpr Index kHeads = 8;
constexpr Index kKeys = 1024;
constexpr Index kTokens = 1024;

/// No model of today gains from the expanded form with fewer tokens.
constexpr Index kFewTokens = 64;

enum class Policy : std::uint8_t { kNever, kWhereItPays, kWhereItIsSafe };

Policy policy() {
  static const Policy chosen = [] {
    const char* set = std::getenv("LATENTA_GGML_EXPAND");
    const std::string_view value = set != nullptr ? set : "";
    if (value == "0") return Policy::kNever;
    if (value == "1") return Policy::kWhereItIsSafe;
    if (!value.empty()) say("LATENTA_GGML_EXPAND must be 0 or 1, so it is ignored");
    return Policy::kWhereItPays;
  }();
  return chosen;
}

struct Widths {
  explicit Widths(const Pattern& pattern)
      : latent(pattern.absorb->ne[0]),
        rope(pattern.attention->src[0]->ne[0] - latent),
        nope(pattern.absorb->src[1]->ne[0]),
        value(pattern.project->ne[0]) {}

  Index latent, rope, nope, value;
};

/// Consecutive tokens of one sequence, and the places in its list that any of them sees.
struct Block {
  Index sequence;
  Index first_token, tokens;
  Index first_key, end_key;
};

std::vector<Block> blocks_of(const Visibility& visibility) {
  std::vector<Block> blocks;
  for (Index b = 0; b < visibility.sequences(); ++b) {
    const Index end = visibility.offsets[b + 1];
    for (Index token = visibility.offsets[b]; token < end; token += kTokens) {
      const Index tokens = std::min(kTokens, end - token);
      blocks.push_back({b, token, tokens,
                        std::ranges::min(std::span(visibility.first).subspan(token, tokens)),
                        std::ranges::max(std::span(visibility.end).subspan(token, tokens))});
    }
  }
  return blocks;
}

/// Compares the multiply-adds of one head in the two forms.
bool pays(const Widths& widths, const Visibility& visibility, const std::vector<Block>& blocks) {
  // Dequantising a weight costs as much as applying it to so many keys.
  constexpr Index kDequantisingCost = 24;
  Index pairs = 0;
  for (std::size_t t = 0; t < visibility.end.size(); ++t)
    pairs += visibility.end[t] - visibility.first[t];
  Index keys = kDequantisingCost;
  for (const Block& block : blocks) keys += block.end_key - block.first_key;
  const Index weights = widths.latent * (widths.nope + widths.value);
  // ggml multiplies quantised weights as integers, at up to twice the speed.
  const Index absorbed =
      pairs * (2 * widths.latent + widths.rope) + std::ssize(visibility.end) * weights / 2;
  const Index expanded = pairs * (widths.nope + widths.rope + widths.value) + keys * weights;
  // The expanded form is further from the peak, as each key meets only one head.
  return expanded + expanded / 8 < absorbed;
}

void copy_channels(const Rows& from, const Rows& to, Index width, Team& team) {
  team.for_each(to.tokens.size, to.heads.size * to.streams.size * width, [&](Index token, int) {
    for (Index stream = 0; stream < to.streams.size; ++stream) {
      for (Index head = 0; head < to.heads.size; ++head)
        std::memcpy(to.at(token, head, stream), from.at(token, head, stream), 4 * width);
    }
  });
}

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

  /// Merges the states over each chunk of keys into the node's result.
  void run(const Block& block) const {
    const latenta_tensor total = own(node_.out, block).channels(0, widths_.value).tensor();
    const std::array outs{total, part(buffers_.out, block.tokens)};
    const std::array lses{lse_of(buffers_.total_lse, block), lse_of(buffers_.lse, block)};
    std::fill_n(reinterpret_cast<float*>(buffers_.total_lse.data), block.tokens * kHeads,
                -std::numeric_limits<float>::infinity());
    for (Index key = block.first_key; key < block.end_key; key += kKeys) {
      const Index keys = std::min(kKeys, block.end_key - key);
      read_keys(block, key, keys);
      expand(buffers_.key_weights, false, part(buffers_.keys, keys));
      expand(buffers_.value_weights, true, part(buffers_.values, keys));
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

 private:
  [[nodiscard]] Rows own(const Rows& rows, const Block& block) const {
    return rows.joined()
        .narrow(&Rows::tokens, block.first_token, block.tokens)
        .narrow(&Rows::heads, first_head_, heads_);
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

  /// Multiplies the latents by each head's weight, which is [latent, width] or its transpose.
  void expand(const Rows& weights, bool is_transposed, const latenta_tensor& out) const {
    auto args = initialised(latenta_bmm_transpose_args_init);
    args.a = view(buffers_.latents.data, LATENTA_DTYPE_FLOAT32,
                  {{out.shape[0], buffers_.latents.tokens.bytes}, {heads_, 0}}, widths_.latent);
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
    segment.causal = false;
    segment.first_visible = view(std::span(first).first(block.tokens));
    segment.visible = view(std::span(end).first(block.tokens));
    latenta_attention_args args = node_.options();
    args.segments = {&segment, 1};
    args.q = own(node_.q, block).channels(0, widths_.nope).tensor();
    if (widths_.rope > 0) {
      args.q_rope = own(node_.q, block).channels(widths_.latent, widths_.rope).tensor();
      segment.k_rope = buffers_.ropes.narrow(&Rows::tokens, 0, keys).tensor();
    }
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

bool may_expand(const ggml_tensor& node) {
  return node.op == GGML_OP_MUL_MAT && policy() != Policy::kNever &&
         (node.ne[1] >= kFewTokens || policy() == Policy::kWhereItIsSafe);
}

bool Expansion::absorb(Masks& masks, Team& team) {
  auto visibility = masks.read(Attention(*pattern_.attention).mask_source(), team);
  const std::vector<Block> blocks = blocks_of(*visibility);
  const Widths widths(pattern_);
  const auto sees_nothing = [](const Block& block) { return block.first_key == block.end_key; };
  if (visibility->form == Visibility::Form::kBiased || std::ranges::any_of(blocks, sees_nothing) ||
      (policy() == Policy::kWhereItPays && !pays(widths, *visibility, blocks))) {
    return false;
  }
  // This takes the memory while ggml can still compute the absorbed form.
  static_cast<void>(Buffers(widths));
  copy_channels(Rows::tokens_first(*pattern_.absorb->src[1]), Rows::tokens_first(*pattern_.absorb),
                widths.nope, team);
  visibility_ = std::move(visibility);
  is_expanded_ = true;
  return true;
}

bool Expansion::attend(Team& team) {
  if (!is_expanded_) return false;
  try {
    const std::vector<Block> blocks = blocks_of(*visibility_);
    for (Index head = 0; head < pattern_.absorb->ne[2]; head += kHeads) {
      const HeadPass pass(pattern_, *visibility_, head, team);
      for (const Block& block : blocks) pass.run(block);
    }
  } catch (const std::exception& error) {
    GGML_ABORT("latenta: %s", error.what());
  }
  count(GGML_OP_FLASH_ATTN_EXT, Event::kExpanded);
  visibility_.reset();
  return true;
}

bool Expansion::project(Team& team) {
  if (!is_expanded_) return false;
  const ggml_tensor& node = *pattern_.project;
  copy_channels(Rows::tokens_first(*node.src[1]), Rows::tokens_first(node), node.ne[0], team);
  return true;
}

}  // namespace latenta_ggml
