#include "cpu/load/scaled.hpp"

#include <algorithm>

#include "cpu/matmul/dots.hpp"
#include "cpu/matmul/microkernel.hpp"
#include "cpu/simd/codes.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// Walks the stretches of a row that share a scale, which are the same in all rows.
class Stretches {
 public:
  explicit Stretches(const Source& source)
      : group_(source.scales.group),
        stride_(source.scales.stride),
        width_(source.width),
        first_scale_(source.first_scale()),
        first_end_(group_ - (source.scales.offset + source.first) % group_) {}

  /// Calls `body(begin, end, scale)`, which count from the source's first value.
  template <typename Body>
  [[gnu::always_inline]] void walk(const std::byte* scales, const Body& body) const {
    scales += first_scale_;
    for (Index begin = 0, end = first_end_; begin < width_;
         begin = end, end += group_, scales += stride_)
      body(begin, std::min(end, width_), read<float>(scales));
  }

 private:
  Index group_;
  Index stride_;
  Index width_;
  Index first_scale_;
  Index first_end_;
};

template <DType kType>
[[gnu::noinline]] void widen_tail(const std::byte* from, Index count, Vec scale, float* to) {
  const auto [low, high] = widen_run<kType>(from, count);
  store_first(to, std::array{low * scale, high * scale}, 4 * count);
}

/// Widens the usual tile, whose rows have kDepth values and one scale each.
template <DType kType>
void widen_whole_rows(const Source source, float* tile, Index pitch, Prefetcher& shared) {
  Prefetcher ahead = shared;
  const Pace pace = ahead.pace_for(work_to_widen(kDepth));
  const Index place = source.first_scale();
  for (Index row = 0; row < source.count; ++row, tile += pitch) {
    const std::byte* from = source.rows[row] + source.first;
    const Vec scale = splat(read<float>(source.scales.rows[row] + place)) * kRunUnit<kType>;
#pragma GCC unroll 8
    for (Index i = 0; i < kDepth; i += kByteRun) {
      const auto [low, high] = widen_run<kType>(from + i);
      store(tile + i, low * scale);
      store(tile + i + kLanes, high * scale);
    }
    ahead.step(pace);
  }
  shared = ahead;
}

template <DType kType>
void widen_rows_of(const Source source, float* tile, Index pitch, Prefetcher& shared) {
  if (source.width == kDepth && source.has_one_scale())
    return widen_whole_rows<kType>(source, tile, pitch, shared);
  Prefetcher ahead = shared;
  const Pace pace = ahead.pace_for(work_to_widen(source.width));
  const Stretches stretches(source);
  for (Index row = 0; row < source.count; ++row, tile += pitch) {
    const std::byte* from = source.rows[row] + source.first;
    if (source.width % kLanes != 0) store(tile + source.width / kLanes * kLanes, Vec{});
    stretches.walk(source.scales.rows[row],
                   [&](Index i, Index end, float factor) __attribute__((always_inline)) {
                     const Vec scale = splat(factor * kRunUnit<kType>);
#pragma GCC unroll 2
                     for (; i + kByteRun <= end; i += kByteRun) {
                       const auto [low, high] = widen_run<kType>(from + i);
                       store(tile + i, low * scale);
                       store(tile + i + kLanes, high * scale);
                     }
                     if (i < end) [[unlikely]]
                       widen_tail<kType>(from + i, end - i, scale, tile + i);
                   });
    ahead.step(pace);
  }
  shared = ahead;
}

template <DType kType>
[[gnu::noinline]] Vec multiply_tail(const std::byte* from, const float* vector, Index count) {
  const auto [low, high] = widen_run<kType>(from, count);
  const auto [first, second] = load_first<std::array<Vec, 2>>(vector, 4 * count);
  return fma(low, first, high * second);
}

template <DType kType, int kCount>
[[gnu::noinline]] void multiply_rows(const ScaledDots dots, Prefetcher& shared) {
  constexpr int kChains = kCount <= 2 ? 2 : 1;
  const Source& source = dots.rows;
  Prefetcher ahead = shared;
  const Index stride = ahead.stride_for(kCount * kCacheLine / kLanes);
  const Stretches stretches(source);
  for (Index row = 0; row < source.count; ++row) {
    const std::byte* from = source.rows[row] + source.first;
    std::array<Vec, 4> totals{};
    stretches.walk(source.scales.rows[row], [&](Index i, Index end,
                                                float factor) __attribute__((always_inline)) {
      std::array<std::array<Vec, kChains>, kCount> sums{};
      const auto step = [&](Index at) __attribute__((always_inline)) {
        const std::array<Vec, 2> values = widen_run<kType>(from + at);
#pragma GCC unroll 8
        for (Index j = 0; j < Index{2} * kCount; ++j) {
          Vec& sum = sums[j / 2][j % kChains];
          sum = fma(values[j % 2], load(dots.vectors + j / 2 * dots.pitch + at + j % 2 * kLanes),
                    sum);
        }
      };
      for (; i + kCacheLine <= end; i += kCacheLine) {
        ahead.step(stride);
#pragma GCC unroll 4
        for (Index at = 0; at < kCacheLine; at += kByteRun) step(i + at);
      }
      for (; i + kByteRun <= end; i += kByteRun) step(i);
      const Vec scale = splat(factor * kRunUnit<kType>);
#pragma GCC unroll 4
      for (Index v = 0; v < kCount; ++v) {
        Vec sum = kChains == 1 ? sums[v][0] : sums[v][0] + sums[v][kChains - 1];
        if (i < end) [[unlikely]]
          sum += multiply_tail<kType>(from + i, dots.vectors + v * dots.pitch + i, end - i);
        totals[v] = fma(sum, scale, totals[v]);
      }
    });
    store(dots.c + row * dot_work(kCount), sum_groups<1>(totals));
  }
  shared = ahead;
}

#ifdef LATENTA_BFLOAT16_DOT
template <int kCount>
[[gnu::noinline]] void multiply_float8_rows(const ScaledDots dots, Prefetcher& shared) {
  const Source& source = dots.rows;
  Prefetcher ahead = shared;
  const Index stride = ahead.stride_for(Index{2} * kCount);
  const Stretches stretches(source);
  for (Index row = 0; row < source.count; ++row) {
    const std::byte* from = source.rows[row] + source.first;
    std::array<Vec, 4> totals{};
    stretches.walk(source.scales.rows[row], [&](Index i, Index end,
                                                float factor) __attribute__((always_inline)) {
      std::array<std::array<Vec, 2>, kCount> sums{};
      const auto step = [&](Vec codes) __attribute__((always_inline)) {
        ahead.step(stride);
        const std::array<Vec, 2> values = widen_codes_mingled(codes);
#pragma GCC unroll 8
        for (Index j = 0; j < Index{2} * kCount; ++j) {
          const Vec vector = load(dots.vectors + j / 2 * dots.pitch + i / 2 + j % 2 * kLanes);
          sums[j / 2][j % 2] = dot_bfloat16(values[j % 2], vector, sums[j / 2][j % 2]);
        }
      };
      for (; i + kCodeRun <= end; i += kCodeRun) step(load(from + i));
      if (i < end) [[unlikely]]
        step(load_first<Vec>(from + i, end - i));
      const Vec scale = splat(factor * kRunUnit<DType::kFloat8E4M3>);
#pragma GCC unroll 4
      for (Index v = 0; v < kCount; ++v) totals[v] = fma(sums[v][0] + sums[v][1], scale, totals[v]);
    });
    store(dots.c + row * dot_work(kCount), sum_groups<1>(totals));
  }
  shared = ahead;
}
#endif

}  // namespace

void arrange_scaled_vectors([[maybe_unused]] Format format, [[maybe_unused]] float* vectors,
                            [[maybe_unused]] Index pitch, [[maybe_unused]] Index count,
                            [[maybe_unused]] Index words) {
#ifdef LATENTA_BFLOAT16_DOT
  for (Index v = 0; format == Format::kBFloat16Pair && v < count; ++v, vectors += pitch) {
    for (Index i = 0; i < words; i += Index{2} * kLanes) {
      const Vec second = i + kLanes < words ? load(vectors + i + kLanes) : Vec{};
      store(vectors + i, mingle(load(vectors + i), second));
    }
  }
#endif
}

void widen_rows(const Source& source, float* tile, Index pitch, Prefetcher& ahead) {
  with_weight_codes(source.dtype,
                    [&]<DType kType>() { widen_rows_of<kType>(source, tile, pitch, ahead); });
}

void multiply(const ScaledDots& dots, Prefetcher& ahead) {
#ifdef LATENTA_BFLOAT16_DOT
  if (dots.format == Format::kBFloat16Pair) {
    constexpr std::array kByCount{multiply_float8_rows<1>, multiply_float8_rows<2>,
                                  multiply_float8_rows<3>, multiply_float8_rows<kMaxScaledVectors>};
    return kByCount[dots.count - 1](dots, ahead);
  }
#endif
  with_weight_codes(dots.rows.dtype, [&]<DType kType>() {
    constexpr std::array kByCount{multiply_rows<kType, 1>, multiply_rows<kType, 2>,
                                  multiply_rows<kType, 3>, multiply_rows<kType, kMaxScaledVectors>};
    kByCount[dots.count - 1](dots, ahead);
  });
}

}  // namespace latenta::cpu::LATENTA_ISA
