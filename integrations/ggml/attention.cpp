#include "attention.hpp"

#include <bit>
#include <cmath>
#include <limits>

#include "report.hpp"

namespace latenta_ggml {
namespace {

float float_parameter(const ggml_tensor& node, int i) {
  return std::bit_cast<float>(node.op_params[i]);
}

/// Returns ALiBi's factors of the mask. The heads past the largest power of two get the slopes
/// between those of the earlier heads.
std::vector<float> slopes_of(float max_bias, Index heads) {
  const auto whole = static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(heads)));
  std::vector<float> slopes;
  for (Index h = 0; h < heads; ++h) {
    const float step = static_cast<float>(h % whole) + (h < whole ? 1.0F : 0.5F);
    slopes.push_back(std::exp2(-max_bias * step / static_cast<float>(whole)));
  }
  return slopes;
}

Attention one_stream(Attention node, Index stream) {
  node.first_stream = stream;
  node.q = node.q.narrow(&Rows::streams, stream, 1);
  node.out = node.out.narrow(&Rows::streams, stream, 1);
  if (node.kv_rows != nullptr) return node;
  node.k = node.k.narrow(&Rows::streams, stream, 1);
  node.v = node.v.narrow(&Rows::streams, stream, 1);
  return node;
}

/// Returns all heads, unless latenta cannot describe their masks or their keys together.
Index heads_per_call(const Attention& node) {
  const Index heads = node.q.heads.size;
  if (node.mask != nullptr && node.mask->ne[2] != 1 && node.mask->ne[2] != heads) return 1;
  const auto takes_all_heads = [](const Rows& rows) {
    return is_plain(rows.type) || rows.heads.bytes == rows.row_bytes();
  };
  return takes_all_heads(node.k) && takes_all_heads(node.v) ? heads : heads / node.k.heads.size;
}

/// Returns the mask of some heads as [streams or 1, heads or 1, queries, columns].
latenta_tensor bias_of(const Attention& node, Index first_head, Index heads) {
  const Rows mask = Rows::tokens_first(*node.mask);
  return view(mask.at(0, first_head % mask.heads.size, node.first_stream % mask.streams.size),
              LATENTA_DTYPE_FLOAT16,
              {{std::min(mask.streams.size, node.q.streams.size), mask.streams.bytes},
               {std::min(mask.heads.size, heads), mask.heads.bytes},
               mask.tokens},
              mask.width);
}

void attend(const Attention& node, const Visibility& visibility, Index first_head, Index heads,
            Team& team) {
  const Index group = node.q.heads.size / node.k.heads.size;
  const Index kv_heads = std::max<Index>(heads / group, 1);
  const Rows q = node.q.narrow(&Rows::heads, first_head, heads);
  const Rows k = node.k.narrow(&Rows::heads, first_head / group, kv_heads);
  const Rows v = node.v.narrow(&Rows::heads, first_head / group, kv_heads);

  latenta_attention_args args = node.options();
  auto segment = initialised(latenta_segment_init);
  args.segments = {&segment, 1};
  args.sink = node.sink(first_head, heads);
  args.out = node.out.narrow(&Rows::heads, first_head, heads).tensor();
  // ggml also rounds the queries to int8 over such keys.
  args.integer_products = k.type == GGML_TYPE_Q8_0 || k.type == GGML_TYPE_Q4_0;
  visibility.describe(segment);

  const Paging paging = visibility.paging;
  const Index rope = node.is_latent() ? k.width - v.width : 0;
  args.q = q.channels(0, q.width - rope).tensor();
  if (rope > 0) args.q_rope = q.channels(v.width, rope).tensor();
  if (node.is_latent() || !is_plain(k.type)) {
    segment.cache = paged_cache(k, paging, rope);
  } else {
    segment.k = paged_tensor(k, paging);
  }
  latenta_latent_cache values;
  if (!node.is_latent() && is_plain(v.type)) {
    segment.v = paged_tensor(v, paging);
  } else if (!node.is_latent()) {
    values = paged_cache(v, paging, 0);
    segment.value_cache = &values;
  }

  std::vector<float> slopes;
  if (visibility.form == Visibility::Form::kBiased) {
    segment.bias = bias_of(node, first_head, heads);
    if (node.max_bias > 0) {
      slopes = slopes_of(node.max_bias, node.q.heads.size);
      segment.bias_slopes = view(&slopes[first_head], LATENTA_DTYPE_FLOAT32, {}, heads);
    }
  }
  if (!visibility.padding.empty()) {
    segment.hide = view(visibility.padding.data(), LATENTA_DTYPE_UINT8,
                        {{q.streams.size, visibility.width}, {q.tokens.size, 0}}, visibility.width);
  }
  check(latenta_attention(&args, team.context()));
}

}  // namespace

bool Attention::takes(const ggml_tensor& node) {
  // The parameters are the three floats, a precision, and a bound on the keys that a query sees.
  // latenta sums in float32, which satisfies every precision, and it counts the keys itself.
  if (!has_at_most(node, 6, 5) || !has_rows_of(node, GGML_TYPE_F32) || !ggml_is_contiguous(&node) ||
      !has_rows_of(*node.src[0], GGML_TYPE_F32) || !is_cache(*node.src[1]) ||
      !is_cache(*node.src[2])) {
    return false;
  }
  const Attention a(node);
  const Index streams = a.kv_rows != nullptr ? 1 : a.q.streams.size;
  const Index columns = a.mask_source().columns;
  const bool keys_fit = a.k.heads.size == a.v.heads.size && a.k.tokens.size == a.v.tokens.size &&
                        a.q.heads.size % a.k.heads.size == 0 && a.k.streams.size == streams &&
                        a.v.streams.size == streams;
  const bool mask_fits =
      a.mask == nullptr || (has_rows_of(*a.mask, GGML_TYPE_F16) && a.mask->ne[0] >= columns &&
                            a.mask->ne[1] >= a.q.tokens.size);
  return keys_fit && mask_fits && std::isfinite(a.scale) && std::isfinite(a.softcap) &&
         (a.sinks == nullptr || has_rows_of(*a.sinks, GGML_TYPE_F32)) &&
         (a.kv_rows == nullptr || (a.mask != nullptr && has_rows_of(*a.kv_rows, GGML_TYPE_I32)));
}

Attention::Attention(const ggml_tensor& node)
    : q(Rows::tokens_first(*node.src[0])),
      k(Rows::tokens_first(*node.src[1])),
      v(Rows::tokens_first(*node.src[2])),
      out(Rows::heads_first(node)),
      mask(node.src[3]),
      sinks(node.src[4]),
      kv_rows(node.src[5]),
      scale(float_parameter(node, 0)),
      max_bias(float_parameter(node, 1)),
      softcap(float_parameter(node, 2)) {}

bool Attention::is_latent() const {
  return k.heads.size == 1 && v.width <= k.width && v.starts_like(k);
}

bool Attention::streams_join() const {
  const Index rows = rows_per_stream(k);
  return q.streams_join() && rows >= 0 && rows == rows_per_stream(v) &&
         rows * k.streams.size <= std::numeric_limits<std::int32_t>::max() &&
         (mask == nullptr || mask->ne[3] == 1 || mask->ne[3] == q.streams.size);
}

MaskSource Attention::mask_source() const {
  return {.mask = mask,
          .kv_rows = kv_rows,
          .columns = kv_rows != nullptr ? kv_rows->ne[0] : k.tokens.size,
          .queries = q.tokens.size,
          .first_stream = first_stream,
          .streams = q.streams.size,
          .rows_per_stream = rows_per_stream(k),
          .sharing_heads = q.heads.size / k.heads.size};
}

latenta_attention_args Attention::options() const {
  auto args = initialised(latenta_attention_args_init);
  args.scale = scale;
  if (softcap != 0) args.softcap = std::abs(softcap);
  return args;
}

latenta_tensor Attention::sink(Index first_head, Index heads) const {
  if (sinks == nullptr) return {};
  return view(static_cast<const float*>(sinks->data) + first_head, LATENTA_DTYPE_FLOAT32, {},
              heads);
}

void run_attention(const ggml_tensor& node, Masks& masks, Team& team) {
  const Attention whole(node);
  const Index heads = heads_per_call(whole);
  const Index calls = whole.streams_join() ? 1 : whole.q.streams.size;
  bool is_sparse = false;
  for (Index stream = 0; stream < calls; ++stream) {
    const Attention piece = calls == 1 ? whole : one_stream(whole, stream);
    const auto visibility = masks.read(piece.mask_source(), team);
    is_sparse |= visibility->form == Visibility::Form::kLists;
    for (Index head = 0; head < whole.q.heads.size; head += heads)
      attend(piece, *visibility, head, heads, team);
  }
  if (is_sparse) count(node.op, Event::kSparse);
}

}  // namespace latenta_ggml
