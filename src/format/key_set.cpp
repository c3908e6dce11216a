#include "format/key_set.hpp"

#include <algorithm>

namespace latenta {
namespace {

constexpr int kHeadAxis = 2;

/// Gives each leading axis of one entry the size that it has in `rows`.
TensorView spread(TensorView view, const TensorView& rows) {
  for (int axis = 0; axis <= kHeadAxis; ++axis) {
    if (view.shape[axis] == 1) view.strides[axis] = 0;
    view.shape[axis] = rows.shape[axis];
  }
  return view;
}

TensorView with_rank(TensorView view, int rank) {
  if (view.rank == 0) {
    view.rank = 1;
    view.shape[0] = 1;
    view.strides[0] = 1;
  }
  while (view.rank < rank) view = view.split(0, 1);
  return view;
}

/// Packed keys become one page, and padded keys a page for each sequence.
TensorView as_pages(const TensorView& tensor, Addressing addressing) {
  if (addressing == Addressing::kPacked) return tensor.split(0, 1);
  return addressing == Addressing::kPadded ? tensor.transpose(1, 2) : tensor;
}

Heads heads_of(const Segment& segment, const TensorView& tensor,
               const std::optional<TensorView>& rope, const std::optional<TensorView>& scale,
               DType query_dtype) {
  const Addressing addressing = addressing_of(segment);
  Heads heads{.rows = row_starts(as_pages(tensor, addressing), segment.nz)};
  heads.gap = strip_gap(heads.rows, segment.nz);
  heads.rope = rope ? row_starts(as_pages(*rope, addressing), segment.nz) : heads.rows;
  if (!rope) heads.rope.shape[3] = 0;
  if (!rope && scale) heads.rope.dtype = query_dtype;
  if (heads.rope.shape[kHeadAxis] == 1) heads.rope.strides[kHeadAxis] = 0;
  if (scale) heads.scale = spread(as_pages(with_rank(*scale, tensor.rank), addressing), heads.rows);
  return heads;
}

/// Cuts each row into `count` heads. Returns false if a head would start inside a strip.
bool cut(TensorView& rows, Index count, Index gap) {
  rows = rows.split(kHeadAxis, count);
  const Index bytes = rows.shape[3] * size_of(rows.dtype);
  rows.strides[kHeadAxis] = count == 1 ? 0 : across_strips(bytes, gap) / size_of(rows.dtype);
  return count == 1 || gap == 0 || bytes % kStrip == 0;
}

/// Fills in the views for a fast reader. Returns false if the heads do not suit one.
bool view_heads(Heads& heads, const Cache& cache, Index count, Index rope_count) {
  if (cache.reader == Reader::kParts) return false;
  heads.gap = cache.gap();
  heads.rows = cache.latent_rows();
  heads.rope = cache.rope_rows();
  if (!cut(heads.rows, count, heads.gap) || !cut(heads.rope, rope_count, heads.gap)) return false;
  const std::optional<TensorView> scale = cache.scale_rows();
  if (!scale) return true;
  const Index groups = scale->shape[2];
  if (groups > 1 && groups % count != 0) return false;
  heads.scale = spread(scale->split(kHeadAxis, groups > 1 ? count : 1), heads.rows);
  return true;
}

/// The rope has a head for each of the `count` heads if it is wider than `rope_dim`.
Heads heads_of(const LatentCache& given, Index count, Index rope_dim) {
  Heads heads;
  const Cache& cache = heads.cache.emplace(given);
  const Index rope_count = rope_dim > 0 && cache.rope_dim > rope_dim ? count : 1;
  heads.of_parts = !view_heads(heads, cache, count, rope_count);
  if (heads.of_parts) {
    const auto shaped = [&](Index own, Index width) {
      return TensorView::dense(nullptr, exact_dtype_of(cache.format),
                               {cache.pages, cache.page_size, own, width});
    };
    heads.rows = shaped(count, cache.latent_dim / count);
    heads.rope = shaped(rope_count, rope_dim);
    heads.gap = 0;
    if (is_in_ggml_blocks(cache.format) && heads.rows.shape[3] % kBlock == 0 &&
        rope_dim % kBlock == 0)
      heads.blocks = cache.latent().storage;
  }
  heads.rope.shape[3] = rope_dim;
  return heads;
}

Heads keys_of(const AttentionArgs& args, const Segment& segment) {
  const TensorView q_rope = rope_queries(args);
  if (segment.k)
    return heads_of(segment, *segment.k, segment.k_rope, segment.k_scale, q_rope.dtype);
  return heads_of(segment.cache, heads_in_cache(args, segment), q_rope.shape[2]);
}

bool are_read_alike(const Heads& a, const Heads& b) {
  if (a.of_parts || b.of_parts)
    return a.of_parts && b.of_parts && a.blocks == b.blocks && a.rope.shape[2] == b.rope.shape[2];
  return a.gap == 0 && b.gap == 0 && a.rows.dtype == b.rows.dtype && a.rope.dtype == b.rope.dtype &&
         a.group() == b.group() &&
         (!a.scale || !b.scale || a.scale->strides[3] == b.scale->strides[3]);
}

}  // namespace

Index heads_in_cache(const AttentionArgs& args, const Segment& segment) {
  const Index width = args.q.shape[2];
  if ((!segment.v && !segment.value_cache) || width == 0) return 1;
  return std::max<Index>(shape_of(segment.cache).latent_dim / width, 1);
}

TensorView rope_queries(const AttentionArgs& args) {
  if (args.q_rope) return *args.q_rope;
  TensorView none = args.q;
  none.shape[2] = 0;
  if (args.q_scale) none.dtype = DType::kBFloat16;  // It holds every int8 code.
  return none;
}

KeySet::KeySet(const AttentionArgs& args, const Segment& segment)
    : given(segment),
      addressing(addressing_of(segment)),
      keys(keys_of(args, segment)),
      sequences(segment.cu_seqlens_q ? segment.cu_seqlens_q->shape[0] - 1 : args.q.shape[0]),
      capacity(keys.slots()) {
  if (segment.v) {
    values = heads_of(segment, *segment.v, std::nullopt, segment.v_scale, keys.rope.dtype);
  } else if (segment.value_cache) {
    values = heads_of(*segment.value_cache, kv_heads(), 0);
  }
  if (segment.block_table) capacity = segment.block_table->shape[1] * keys.page_size();
  if (segment.indices) capacity = segment.indices->shape[1];
  if (segment.k_lens) capacity /= std::max<Index>(sequences, 1);
}

bool is_one_list(const AttentionArgs& args) {
  if (args.segments.size() == 1) return true;
  const auto is_list = [](const Segment& segment) { return segment.indices && !segment.bias; };
  if (args.q.device != Device::kCpu || !std::ranges::all_of(args.segments, is_list)) return false;
  const KeySet first(args, args.segments[0]);
  return std::ranges::all_of(args.segments.subspan(1), [&](const Segment& segment) {
    const KeySet other(args, segment);
    return other.kv_heads() == first.kv_heads() && are_read_alike(other.keys, first.keys) &&
           (other.values && first.values ? are_read_alike(*other.values, *first.values)
                                         : !other.values && !first.values);
  });
}

}  // namespace latenta
