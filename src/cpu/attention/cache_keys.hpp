// Keys that lie in a cache. All heads share one, whose latent is also the value.
#pragma once

#include "cpu/attention/attention.hpp"
#include "cpu/load/slots.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// A copy of a cache's strides, which stores to KeyRows cannot alias: with pages of one token, the
/// loops that use it are hot.
struct Pages {
  explicit Pages(const TensorView& view)
      : data(static_cast<const std::byte*>(view.data)),
        page_bytes(view.strides[0] * size_of(view.dtype)),
        row_bytes(view.strides[1] * size_of(view.dtype)) {}

  [[nodiscard]] const std::byte* at(Index page, Index row) const {
    return data + (page * page_bytes + row * row_bytes);
  }

  const std::byte* data;
  Index page_bytes;
  Index row_bytes;
};

class RowFinder {
 public:
  explicit RowFinder(const Cache& cache)
      : latent_(cache.latent().codes), rope_(cache.rope().codes), scale_(cache.latent().scales) {}

  void operator()(Index page, Index row, Index j, StoredRows& rows) const {
    rows.row[j] = latent_.at(page, row);
    rows.rope[j] = rope_.at(page, row);
    if (scale_.data != nullptr) rows.scale[j] = scale_.at(page, row);
  }

 private:
  Place latent_;
  Place rope_;
  Place scale_;
};

/// Calls `body(find)`, where `find(page, row, j, rows)` enters key j of a tile.
template <typename Body>
void with_row_finder(const Cache& cache, const Body& body) {
  if (cache.reader != Reader::kParts) return body(RowFinder(cache));
  body([&cache](Index page, Index row, Index j, StoredRows& rows) {
    rows.place[j] = {page, row};
    rows.cache[j] = &cache;
  });
}

class PagedKeys final : public KeySource {
 public:
  PagedKeys(const LatentCache& cache, const TensorView& block_table, const TensorView& seq_lens)
      : cache_(cache), block_table_(block_table), seq_lens_(seq_lens) {}

  [[nodiscard]] Range keys_of(Index sequence) const override {
    return {0, index_at(seq_lens_, sequence)};
  }

  void locate(Index sequence, Index /*kv_head*/, Range keys, KeyRows& rows) const override {
    with_row_finder(cache_, [&](const auto find) {
      for_each_paged(block_table_, cache_.page_size, sequence, keys,
                     [&](Index page, Index row, Index j) { find(page, row, j, rows.keys); });
    });
  }

 private:
  Cache cache_;
  const TensorView& block_table_;
  const TensorView& seq_lens_;
};

inline Storage storage_of(const Cache& cache) {
  if (cache.reader == Reader::kParts) {
    const DType dtype = exact_dtype_of(cache.format);
    return {.dtype = dtype, .rope_dtype = dtype, .of_parts = true};
  }
  return {.dtype = cache.latent().storage,
          .rope_dtype = cache.format.dtype,
          .scales = scales_of(cache, nullptr),
          .gap = cache.gap()};
}

/// What dense and sparse MLA have in common.
template <typename Args>
Attention latent_attention(const Args& args, Index sequences) {
  return {.q = {args.q_latent, args.q_rope},
          .cu_seqlens_q = std::nullopt,
          .sequences = sequences,
          .kv_heads = 1,
          .min_split = 512,
          .options = options_of(args),
          .out = args.out,
          .lse = args.lse,
          .keys = storage_of(Cache(args.cache))};
}

}  // namespace latenta::cpu::LATENTA_ISA
