// Brings rows of parts into a tile of 16-bit values. A run's scale lands beside its codes, so a
// thread widens what it copied itself, and the tile needs neither more memory nor another barrier.
#pragma once

#include "cuda/load/shared_tile.cuh"
#include "cuda/load/tile_parts.hpp"

namespace latenta::cuda {

template <typename Tile>
class PartLoader {
 public:
  /// Starts this thread's copies for one row of the tile; of zeros, unless `real`.
  LATENTA_DEVICE static void copy_row(const TileParts& all, int tile, int row,
                                      std::array<unsigned, 2> place, bool real) {
#pragma unroll 1
    for (int i = 0; i < all.count; ++i) {
      const TilePart& part = all.parts[i];
      const std::byte* codes = part.codes.at(place[0], place[1]);
      if (is_code(part.storage)) {
        copy_codes(part, tile, row, codes, part.scales.at(place[0], place[1]), real);
      } else {
        for_own(2 * part.runs, [&](int chunk) {
          copy_async(tile + Tile::offset(row, 2 * part.first_run + chunk),
                     codes + Run::distance(chunk, part.codes.gap),
                     real && part.codes.data != nullptr);
        });
      }
    }
  }

  /// Each thread fills the runs that it will widen. A scale or an e4m3 code of all ones is NaN.
  LATENTA_DEVICE static void fill_row_with_nan(const TileParts& all, int tile, int row) {
#pragma unroll 1
    for (int i = 0; i < all.count; ++i) {
      for_own(all.parts[i].runs, [&](int run) {
        const int landing = tile + Tile::landing(row, all.parts[i].first_run + run);
        *shared_at<Words>(landing) = *shared_at<Words>(landing ^ kChunk) = {{~0U, ~0U, ~0U, ~0U}};
      });
    }
  }

  /// This thread's copies for the row must have landed.
  template <DType kType>
  LATENTA_DEVICE static void widen_row(const TileParts& all, int tile, int row) {
#pragma unroll 1
    for (int i = 0; i < all.count; ++i) {
      const TilePart& part = all.parts[i];
      if (part.storage == DType::kFloat8E4M3) {
        widen<kType, DType::kFloat8E4M3>(part, tile, row);
      } else if (part.storage == DType::kFloat4E2M1) {
        widen<kType, DType::kFloat4E2M1>(part, tile, row);
      } else if (kType == DType::kBFloat16 && part.storage == DType::kInt8) {
        widen<kType, DType::kInt8>(part, tile, row);
      }
    }
  }

 private:
  template <typename Body>
  LATENTA_DEVICE static void for_own(int count, const Body& body) {
#pragma unroll 1
    for (int i = lane_id() % kRowLanes; i < count; i += kRowLanes) body(i);
  }

  LATENTA_DEVICE static int scale_offset(const TilePart& part, int run) {
    const int group = run >> part.group_shift;
    const int earlier = group >> part.interleave_shift;
    return (group - (earlier << part.interleave_shift)) * part.interleave_step + earlier;
  }

  LATENTA_DEVICE static void copy_codes(const TilePart& part, int tile, int row,
                                        const std::byte* codes, const std::byte* scales,
                                        bool real) {
    for_own(part.runs, [&](int run) {
      const int landing = tile + Tile::landing(row, part.first_run + run);
      if (part.storage == DType::kFloat4E2M1) {
        copy_word_async<8>(landing, codes + (Index{run} * 8 + (run >> 2) * part.codes.gap), real);
      } else {
        copy_async(landing, codes + Run::distance(run, part.codes.gap), real);
      }
      if (part.group_shift >= 0)
        copy_word_async(landing ^ kChunk, scales + (scale_offset(part, run) & ~3), real);
    });
  }

  /// Returns a run's scale in both halves of a word.
  template <DType kType>
  LATENTA_DEVICE static std::uint32_t scale_of(const TilePart& part, int run, int landing) {
    if (part.group_shift < 0) return round_pair<kType>(1, 1);
    const auto* byte = shared_at<std::byte>((landing ^ kChunk) + (scale_offset(part, run) & 3));
    const float scale = part.scale == DType::kFloat8E8M0
                            ? from_e8m0(static_cast<std::uint32_t>(*byte))
                            : load_byte(DType::kFloat8E4M3, byte);
    return round_pair<kType>(scale, scale);
  }

  template <DType kType, DType kStorage>
  LATENTA_DEVICE static void widen(const TilePart& part, int tile, int row) {
    for_own(part.runs, [&](int run) {
      const int landing = tile + Tile::landing(row, part.first_run + run);
      const std::uint32_t scale = scale_of<kType>(part, run, landing);
      Tile::template widen_run<kType, kStorage>(
          landing, [&](std::uint32_t pair) { return multiply_pairs<kType>(pair, scale); });
    });
  }
};

}  // namespace latenta::cuda
