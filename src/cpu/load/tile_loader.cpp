#include "cpu/load/tile_loader.hpp"

#include <algorithm>
#include <array>
#include <type_traits>
#include <utility>

#include "cpu/load/readers.hpp"
#include "cpu/load/scaled.hpp"
#include "cpu/matmul/microkernel.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

template <typename Reader>
void copy_rows(const Source source, float* tile, Index pitch, Prefetcher& shared) {
  Prefetcher ahead = shared;
  const Pace pace = ahead.pace_for(work_to_load(source.width * Reader::kSize));
  for (Index row = 0; row < source.count; ++row, tile += pitch) {
    const std::byte* from = source.rows[row] + source.first * Reader::kSize;
    float* to = tile;
    Index left = source.width;
#pragma GCC unroll 4
    for (; left >= Reader::kValues; left -= Reader::kValues) {
      store(to, Reader::read(from, Reader::kValues));
      from += Reader::kValues * Reader::kSize;
      to += kLanes;
    }
    if (left > 0) store(to, Reader::read(from, left));
    ahead.step(pace);
  }
  shared = ahead;
}

/// Stores column `word` of the source. With kUnpair it holds bfloat16 pairs, and makes two rows of
/// floats: moving pairs through the transposition halves the shuffles.
template <bool kUnpair>
void store_column(float* tile, Index pitch, Index word, Vec column) {
  if constexpr (kUnpair) {
    store(tile + 2 * word * pitch, first_of_pair(column));
    store(tile + (2 * word + 1) * pitch, second_of_pair(column));
  } else {
    store(tile + word * pitch, column);
  }
}

template <typename Reader, bool kUnpair>
[[gnu::noinline]] void transpose_edge(const std::byte* const* rows, Index count, Index offset,
                                      Index left, float* tile, Index pitch) {
  std::array<Vec, kLanes> square{};
  for (Index i = 0; i < count; ++i) square[i] = Reader::read(rows[i] + offset, left);
  transpose(square);
  const Index values = std::min(left, Reader::kValues);
  const Index words = ceil_div(values * kLanes, Reader::kValues);
  for (Index i = 0; i < words; ++i) {
    if (kUnpair && 2 * i + 1 == values) {
      store(tile + 2 * i * pitch, first_of_pair(square[i]));
    } else {
      store_column<kUnpair>(tile, pitch, i, square[i]);
    }
  }
}

template <typename Reader, bool kUnpair>
void transpose_rows(const Source source, float* tile, Index pitch, Prefetcher& shared) {
  Prefetcher ahead = shared;
  const Pace pace = ahead.pace_for(work_to_load(kLanes * Reader::kValues * Reader::kSize));
  for (Index row = 0; row < source.count; row += kLanes) {
    const std::byte* const* rows = source.rows + row;
    const Index count = std::min<Index>(kLanes, source.count - row);
    float* to = tile + row;
    for (Index value = 0; value < source.width; value += Reader::kValues) {
      const Index offset = (source.first + value) * Reader::kSize;
      const Index left = source.width - value;
      if (count == kLanes && left >= Reader::kValues) [[likely]] {
        std::array<Vec, kLanes> square{};
#pragma GCC unroll 16
        for (Index i = 0; i < kLanes; ++i)
          square[i] = Reader::read(rows[i] + offset, Reader::kValues);
        transpose(square);
#pragma GCC unroll 16
        for (Index i = 0; i < kLanes; ++i) store_column<kUnpair>(to, pitch, i, square[i]);
      } else {
        transpose_edge<Reader, kUnpair>(rows, count, offset, left, to, pitch);
      }
      to += (kUnpair ? 2 : 1) * pitch * kLanes;
      ahead.step(pace);
    }
  }
  shared = ahead;
}

#ifdef LATENTA_BFLOAT16_DOT
/// Joins each even bfloat16 row with the next, value by value.
void pair_rows(const Source source, float* tile, Prefetcher& shared) {
  Prefetcher ahead = shared;
  const Pace pace = ahead.pace_for(work_to_load(source.width * 4));
  for (Index row = 0; row < source.count; row += 2, tile += kPanel) {
    for (Index i = 0; i < source.width; i += PairReader::kValues) {
      const auto words_of = [&](Index r) {
        if (r == source.count) return Vec{};
        return PairReader::read(source.rows[r] + (source.first + i) * 2, source.width - i);
      };
      const Vec even = words_of(row);
      const Vec odd = words_of(row + 1);
      store(tile + i, zip_bfloat16<0>(even, odd));
      store(tile + i + kLanes, zip_bfloat16<1>(even, odd));
    }
    ahead.step(pace);
  }
  shared = ahead;
}

/// Does the same for 8-bit codes.
template <DType kType>
void pair_code_rows(const Source source, float* tile, Prefetcher& shared) {
  Prefetcher ahead = shared;
  const Pace pace = ahead.pace_for(work_to_load(source.width * 4));
  for (Index row = 0; row < source.count; row += 2, tile += kPanel) {
    const auto codes_of = [&](Index r) {
      return r < source.count ? load_first<Vec>(source.rows[r] + source.first, source.width)
                              : Vec{};
    };
    const std::array both{codes_of(row), codes_of(row + 1)};
    const std::array rows{reinterpret_cast<const std::byte*>(both.data()),
                          reinterpret_cast<const std::byte*>(&both[1])};
    const auto words = CodeReader<kType>::template across<4>(rows.data(), 0);
    for (Index v = 0; v < 4; ++v) store(tile + v * kLanes, words[v]);
    ahead.step(pace);
  }
  shared = ahead;
}

/// kWidth is the source's width, or 0 for any width.
template <DType kType, Index kWidth>
void copy_code_rows(Source source, float* tile, Index pitch, Prefetcher& shared) {
  if (kWidth > 0) source.width = kWidth;
  Prefetcher ahead = shared;
  const Index stride = ahead.stride_for(work_to_load(source.width));
  for (Index row = 0; row < source.count; ++row, tile += pitch) {
    const std::byte* from = source.rows[row] + source.first;
    Index i = 0;
#pragma GCC unroll 2
    for (; i + kCodeRun <= source.width; i += kCodeRun) {
      const auto [first, second] = widen_codes<kType>(load(from + i));
      store(tile + i / 2, first);
      store(tile + i / 2 + kLanes, second);
    }
    for (; i < source.width; i += kByteRun)
      store(tile + i / 2, CodeReader<kType>::read(from + i, source.width - i));
    ahead.step(stride);
  }
  shared = ahead;
}

/// Does the same for whole runs in the NZ layout.
template <DType kType>
void copy_code_strips(const Source source, float* tile, Index pitch, Prefetcher& shared) {
  Prefetcher ahead = shared;
  const Index stride = ahead.stride_for(work_to_load(source.width));
  const Index start = across_strips(source.first, source.gap);
  const Index next = kStrip + source.gap;
  for (Index row = 0; row < source.count; ++row, tile += pitch) {
    const std::byte* from = source.rows[row] + start;
#pragma GCC unroll 2
    for (Index i = 0; i < source.width; i += kCodeRun, from += kCodeRun / kStrip * next) {
      const auto [first, second] = widen_codes<kType>(load_strips<Vec>(from, next));
      store(tile + i / 2, first);
      store(tile + i / 2 + kLanes, second);
    }
    ahead.step(stride);
  }
  shared = ahead;
}

/// Codes go through the transposition in fours, before they are widened: that halves the shuffles.
template <DType kType>
void transpose_codes(const Source source, float* tile, Index pitch, Prefetcher& shared) {
  Prefetcher ahead = shared;
  const Pace pace = ahead.pace_for(2 * work_to_load(kLanes * kCodeRun));
  for (Index row = 0; row < source.count; row += kLanes) {
    const std::byte* const* rows = source.rows + row;
    for (Index value = 0; value < source.width; value += kCodeRun) {
      std::array<Vec, kLanes> square{};
#pragma GCC unroll 16
      for (Index i = 0; i < kLanes; ++i) square[i] = load(rows[i] + source.first + value);
      transpose(square);
      float* to = tile + value / 2 * pitch + row;
#pragma GCC unroll 16
      for (Index i = 0; i < kLanes; ++i, to += 2 * pitch) {
        const auto [first, second] = widen_code_lanes<kType>(square[i]);
        store(to, first);
        store(to + pitch, second);
      }
      ahead.step(pace);
    }
  }
  shared = ahead;
}
#endif

/// Returns the first (kHalf = 0) or the last kLanes values of `a`, each followed by that of `b`.
template <std::size_t kHalf, std::size_t... kPlaces>
Pairs interleave(Pairs a, Pairs b, std::index_sequence<kPlaces...> /*places*/) {
  return __builtin_shufflevector(a, b,
                                 (kHalf * kLanes + kPlaces / 2 + kPlaces % 2 * 2 * kLanes)...);
}

/// Joins as many int8 rows as fill a word.
void join_int8_rows(const Source source, float* tile, Prefetcher& shared) {
  Prefetcher ahead = shared;
  const Pace pace = ahead.pace_for(work_to_load(source.width * kIntegersPerWord));
  const auto join = [&](const auto& bytes_of, float* to) __attribute__((always_inline)) {
    const auto half = [&](Index h) __attribute__((always_inline)) -> Pairs {
      if constexpr (kIntegersPerWord == 2) return widen_bytes(bytes_of(h));
      return (widen_bytes(bytes_of(2 * h)) & 0xFF) | widen_bytes(bytes_of(2 * h + 1)) << 8;
    };
    const Pairs low = half(0);
    const Pairs high = half(1);
    store(to, interleave<0>(low, high, std::make_index_sequence<kByteRun>()));
    store(to + kLanes, interleave<1>(low, high, std::make_index_sequence<kByteRun>()));
  };
  for (Index row = 0; row < source.count; row += kIntegersPerWord, tile += kPanel) {
    const std::byte* const* rows = source.rows + row;
    if (row + kIntegersPerWord <= source.count && source.width == kPanel) [[likely]] {
#pragma GCC unroll 2
      for (Index i = 0; i < kPanel; i += kByteRun)
        join([&](Index r) { return load<Shorts>(rows[r] + source.first + i); }, tile + i);
    } else {
      for (Index i = 0; i < source.width; i += kByteRun) {
        const auto bytes_of = [&](Index r) {
          if (row + r >= source.count) return Shorts{};
          return load_first<Shorts>(rows[r] + source.first + i, source.width - i);
        };
        join(bytes_of, tile + i);
      }
    }
    ahead.step(pace);
  }
  shared = ahead;
}

/// Widens a vector's worth of rows at a time, and transposes those from L1.
void transpose_scaled(const Source& source, float* tile, Index pitch, Prefetcher& ahead) {
  alignas(kCacheLine) std::array<float, kLanes * kDepth> widened;
  std::array<const std::byte*, kLanes> rows{};
  for (Index i = 0; i < kLanes; ++i)
    rows[i] = reinterpret_cast<const std::byte*>(&widened[i * kDepth]);
  for (Index row = 0; row < source.count; row += kLanes) {
    const Index count = std::min<Index>(kLanes, source.count - row);
    widen_rows(source.with_rows(row, count), widened.data(), kDepth, ahead);
    transpose_rows<FloatReader<DType::kFloat32>, false>(
        {DType::kFloat32, rows.data(), count, 0, source.width}, tile + row, pitch, ahead);
  }
}

/// It widens whole blocks, or whole panels where those are smaller.
template <DType kType>
void copy_blocks(const Source source, float* tile, Index pitch, Prefetcher& shared) {
  constexpr int kVectors = std::min(kBlock, kPanel) / kLanes;
  Prefetcher ahead = shared;
  const Pace pace = ahead.pace_for(work_to_widen(source.width));
  for (Index row = 0; row < source.count; ++row, tile += pitch) {
    const std::byte* const from = source.rows[row];
    for (Index i = 0; i < source.width; i += Index{kVectors} * kLanes) {
      const auto values = BlockReader<kType>::template across<kVectors>(&from, source.first + i);
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v) store(tile + i + v * kLanes, values[v]);
    }
    ahead.step(pace);
  }
  shared = ahead;
}

}  // namespace

bool loads_rows_of_strips([[maybe_unused]] Format format, [[maybe_unused]] const Source& source) {
#ifdef LATENTA_BFLOAT16_DOT
  return kCodeRun >= kStrip && format == Format::kBFloat16Pair && size_of(source.dtype) == 1 &&
         widens_codes_quickly() && source.first % kStrip == 0 && source.width % kCodeRun == 0;
#else
  return false;
#endif
}

void load_rows(Format format, const Source& source, float* tile, Index pitch, Prefetcher& ahead) {
  if (source.in_blocks) {
    return with_block_codes(source.dtype,
                            [&]<DType kType>() { copy_blocks<kType>(source, tile, pitch, ahead); });
  }
#ifdef LATENTA_BFLOAT16_DOT
  if (format == Format::kBFloat16Pair && size_of(source.dtype) == 1) {
    return with_byte_dtype(source.dtype, [&]<DType kType>() {
      if (source.gap > 0) return copy_code_strips<kType>(source, tile, pitch, ahead);
      if (!widens_codes_quickly()) return copy_rows<CodeReader<kType>>(source, tile, pitch, ahead);
      (source.width == kDepth ? copy_code_rows<kType, kDepth>
                              : copy_code_rows<kType, 0>)(source, tile, pitch, ahead);
    });
  }
#endif
  if (source.is_scaled()) return widen_rows(source, tile, pitch, ahead);
  with_reader(format, source.dtype,
              [&]<typename Reader>() { copy_rows<Reader>(source, tile, pitch, ahead); });
}

void load_columns(Format format, const Source& source, float* tile, Index pitch,
                  Prefetcher& ahead) {
#ifdef LATENTA_BFLOAT16_DOT
  if (format == Format::kBFloat16Pair && size_of(source.dtype) == 1) {
    return with_weight_codes(source.dtype, [&]<DType kType>() {
      if (widens_codes_quickly() && source.count % kLanes == 0 && source.width % kCodeRun == 0)
        return transpose_codes<kType>(source, tile, pitch, ahead);
      transpose_rows<CodeReader<kType>, false>(source, tile, pitch, ahead);
    });
  }
#endif
  if (source.is_scaled()) return transpose_scaled(source, tile, pitch, ahead);
  with_reader(format, source.dtype, [&]<typename Reader>() {
    if constexpr (std::is_same_v<Reader, FloatReader<DType::kBFloat16>>) {
      transpose_rows<PairReader, true>(source, tile, pitch, ahead);
    } else {
      transpose_rows<Reader, false>(source, tile, pitch, ahead);
    }
  });
}

void load_panel(Format format, const Source& source, float* tile, Prefetcher& ahead) {
#ifdef LATENTA_BFLOAT16_DOT
  if (format == Format::kBFloat16Pair && size_of(source.dtype) == 1) {
    return with_weight_codes(source.dtype,
                             [&]<DType kType>() { pair_code_rows<kType>(source, tile, ahead); });
  }
  if (format == Format::kBFloat16Pair) return pair_rows(source, tile, ahead);
#endif
  if (format == Format::kIntegers) return join_int8_rows(source, tile, ahead);
  load_rows(format, source, tile, kPanel, ahead);
}

}  // namespace latenta::cpu::LATENTA_ISA
