#pragma once

#include <cstdint>
#include <optional>

#include "latenta/context.hpp"
#include "latenta/row_parts.hpp"
#include "latenta/tensor.hpp"

namespace latenta {

/// One token of a quantised cache, as bytes: its latent, float32 scales from a multiple of 4 bytes
/// on, and rope from a multiple of 16, padded to another. The default is FlashMLA's 656 bytes.
struct EntryLayout {
  DType latent = DType::kFloat8E4M3;
  std::int64_t latent_dim = 512;
  std::int64_t groups = 4;
  DType rope = DType::kBFloat16;
  std::int64_t rope_dim = 64;
  /// As in vLLM's cache of indexer keys: a page holds all of its latents, then all of its scales,
  /// with no rope and no padding.
  bool planar = false;

  [[nodiscard]] std::int64_t scale_offset() const;
  [[nodiscard]] std::int64_t rope_offset() const;
  [[nodiscard]] std::int64_t bytes() const;
};

/// A paged cache: views of one buffer or of several. Slot s is row s % page_size of page
/// s / page_size. "The cache's dtype" is that of `rope`. Every operator takes every format.
struct LatentCache {
  TensorView latent{};  ///< [pages, page_size, C]; the cache's dtype, kFloat8E4M3 or kInt8
  TensorView rope{};    ///< [pages, page_size, R]; R may be 0
  /// [pages, page_size, groups], float32, for an 8-bit latent: value = stored * scale[group].
  /// Groups split C evenly. Writes set it to max|group| / 448 or / 127.
  std::optional<TensorView> scale{};
  /// Writes read `scale` instead, and saturate. Strides of 0 then spread it over the cache.
  bool static_scale = false;
  /// Any other byte format. With parts, `latent` is kUInt8 [pages, page_size, bytes] with dense
  /// pages, and C and R are the sums of the parts' widths. Rope parts are stored in the bytes of
  /// `rope`; if its rows are empty, in `latent`'s.
  RowPartList parts{};
  /// Ascend's NZ layout. `latent` and `rope` have dense
  /// pages, within which rows are cut into strips of 32 bytes: all rows' first strips come first.
  bool nz = false;

  /// Views of `entries`, kUInt8 [pages, page_size, layout.bytes()].
  [[nodiscard]] static LatentCache from_entries(const TensorView& entries,
                                                const EntryLayout& layout = {});
};

struct WriteCacheArgs {
  TensorView latent{};  ///< [T, C], in the cache's dtype or float32
  TensorView rope{};    ///< [T, R]
  LatentCache cache{};  ///< Result
  TensorView slots{};   ///< [T]; negative: not written
};

/// cache[slots[t]] = (latent[t], rope[t]). Needs no workspace. Throws Error for a slot past the
/// end. Of tokens that share a slot the last wins on the CPU; on a GPU the slot may get a mixture.
void write_cache(const WriteCacheArgs& args, const Context& context = {});

struct ReadCacheArgs {
  LatentCache cache{};
  TensorView slots{};   ///< [T]; a negative slot reads as zeros
  TensorView latent{};  ///< Result [T, C], in the cache's dtype or float32
  TensorView rope{};    ///< Result [T, R]
};

/// (latent[t], rope[t]) = cache[slots[t]], dequantised. Needs no workspace. Throws Error for a slot
/// past the end.
void read_cache(const ReadCacheArgs& args, const Context& context = {});

struct SlotsOfArgs {
  TensorView positions{};    ///< [T]; a negative position gives slot -1
  TensorView block_table{};  ///< [B, pages per sequence]
  std::int64_t page_size = 0;
  std::optional<TensorView> cu_seqlens{};  ///< [B + 1]; without it, token t is in sequence t
  TensorView out{};                        ///< Result [T], int64
};

/// out[t] = block_table[b, p / page_size] * page_size + p % page_size, for position p of
/// sequence b. Needs no workspace. Throws Error for a position that has no page.
void slots_of(const SlotsOfArgs& args, const Context& context = {});

}  // namespace latenta
