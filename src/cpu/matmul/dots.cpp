#include "cpu/matmul/dots.hpp"

#include <algorithm>
#include <array>

#include "cpu/load/readers.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

using Line = std::array<std::byte, kCacheLine>;

/// Returns the last bytes of a tile's rows, followed by zeros.
[[gnu::noinline]] std::array<Line, kDotRows> tails_of(const Source& part, Index row, Index offset,
                                                      Index bytes) {
  std::array<Line, kDotRows> tails{};
  for (Index m = 0; m < std::min(kDotRows, part.count - row); ++m) {
    std::memcpy(tails[m].data(), part.rows[row + m] + offset, bytes);
  }
  return tails;
}

/// Says whether a block's worth of each row is widened into a buffer first. If groups of lanes
/// repeat the values, widening them in registers would take a third of the arithmetic.
template <typename Reader, int kGroups>
constexpr bool kWidensFirst =
    kReadsBlocks<Reader> || (kGroups > 1 && std::is_same_v<Reader, FloatReader<DType::kFloat16>>);

using Widened = std::array<std::array<float, kBlock>, kDotRows>;

template <typename Reader>
[[gnu::always_inline]] inline void widen_block(const std::array<const std::byte*, kDotRows>& rows,
                                               Index first, Widened& widened) {
  constexpr int kVectors = kBlock / kLanes;
#pragma GCC unroll 6
  for (Index m = 0; m < kDotRows; ++m) {
    const std::array<Vec, kVectors> values = Reader::template across<kVectors>(&rows[m], first);
#pragma GCC unroll 8
    for (Index v = 0; v < kVectors; ++v) store(&widened[m][v * kLanes], values[v]);
  }
}

/// Only the first kUsed of the kHeld registers are multiplied.
template <typename Reader, int kHeld, int kGroups, int kUsed = kHeld>
[[gnu::noinline]] void multiply_dots(const Dots& dots, Prefetcher& shared) {
  constexpr Index kStepBytes = Reader::kValues * Reader::kSize / kGroups;
  constexpr Index kLineSteps = (kReadsBlocks<Reader> ? kBlock : kCacheLine) / kStepBytes;
  Prefetcher ahead = shared;
  const Index stride = ahead.stride_for(
      kHeld * kLineSteps, kReadsBlocks<Reader> ? block_bytes(DType::kInt8) : kCacheLine);
  const Index total = dots.parts[0].count;
  const bool in_streams = dots.in_streams;
  float* const c = dots.c;

  for (Index row = 0; row < total; row += kDotRows) {
    std::array<std::array<Vec, 4>, kDotRows> sums{};
    const float* vectors = dots.vectors;
    const auto step_with =
        [&]<typename From>(From /*reader*/, const auto& address_of) __attribute__((always_inline)) {
          std::array<Vec, kDotRows> words{};
#pragma GCC unroll 6
          for (Index m = 0; m < kDotRows; ++m)
            words[m] = From::template repeat<kGroups>(address_of(m));
#pragma GCC unroll 4
          for (Index v = 0; v < kUsed; ++v) {
            const Vec vector = in_register(load(vectors + v * kLanes));
#pragma GCC unroll 6
            for (Index m = 0; m < kDotRows; ++m) {
              sums[m][v] = multiply_add<Reader::kFormat>(vector, words[m], sums[m][v]);
            }
          }
          vectors += Index{kHeld} * kLanes;
        };
    const auto step = [&]([[maybe_unused]] const auto& address_of) __attribute__((always_inline)) {
      if constexpr (!kReadsBlocks<Reader>) step_with(Reader{}, address_of);
    };

    for (const Source& part : dots.parts) {
      // Past the last row, it is read again and its sums are dropped.
      std::array<const std::byte*, kDotRows> rows{};
#pragma GCC unroll 6
      for (Index m = 0; m < kDotRows; ++m) rows[m] = part.rows[std::min(row + m, total - 1)];

      if constexpr (kStepBytes <= kStrip) {
        if (part.gap > 0) {
          const Index next = kStrip + part.gap;
          const Index strips = ceil_div(part.width * Reader::kSize, kStrip);
          const Index end = strips * next;
          for (Index at = 0; at < end; at += next) {
            ahead.steps<(kDotRows + 1) / 2>(stride);
            // After the last strip comes a page that is not needed, so prefetch the next rows
            // instead.
            const Index soon = at + 2 * next - (at + 2 * next < end ? 0 : end - kDotRows * kStrip);
#pragma GCC unroll 3
            for (Index m = 0; m < kDotRows; m += 2) __builtin_prefetch(rows[m] + soon);
#pragma GCC unroll 1
            for (Index i = at; i < at + kStrip; i += kStepBytes)
              step([&](Index m) { return rows[m] + i; });
          }
          vectors += (dot_vector_words(Reader::kFormat, dots.count, part.width) -
                      strips * (kStrip / kStepBytes) * kHeld * kLanes);
          continue;
        }
      }
      Index at = part.first * Reader::kSize;
      const Index end = at + part.width * Reader::kSize;
      if constexpr (kWidensFirst<Reader, kGroups>) {
        for (; at + kBlock * Reader::kSize <= end; at += kBlock * Reader::kSize) {
          ahead.steps<kDotRows>(stride);
          alignas(kCacheLine) Widened widened;
          widen_block<Reader>(rows, at / Reader::kSize, widened);
#pragma GCC unroll 6
          for (Index m = 0; m < kDotRows && !kReadsBlocks<Reader>; ++m)
            __builtin_prefetch(rows[m] + at + kCacheLine);
#pragma GCC unroll 1
          for (Index i = 0; i < kBlock; i += kLanes / kGroups) {
            step_with(FloatReader<DType::kFloat32>{},
                      [&](Index m) { return reinterpret_cast<const std::byte*>(&widened[m][i]); });
          }
        }
      }
      for (; !kWidensFirst<Reader, kGroups> && at + kCacheLine <= end; at += kCacheLine) {
        if (kGroups == 1 && in_streams) {
#pragma GCC unroll 6
          for (Index m = 0; m < kDotRows; ++m) __builtin_prefetch(rows[m] + at + kLeadOfStreams);
        } else {
          ahead.steps<kDotRows>(stride);
        }
        if constexpr (kGroups > 1) {  // A step is then too long for the core to look past it.
#pragma GCC unroll 6
          for (Index m = 0; m < kDotRows; ++m) __builtin_prefetch(rows[m] + at + kCacheLine);
        }
#pragma GCC unroll 1
        for (Index i = at; i < at + kCacheLine; i += kStepBytes) {
          step([&](Index m) { return rows[m] + i; });
        }
      }
      if (at < end) [[unlikely]] {
        const std::array<Line, kDotRows> tails = tails_of(part, row, at, end - at);
        for (Index i = 0; i < round_up(end - at, kStepBytes * kGroups); i += kStepBytes) {
          step([&](Index m) { return tails[m].data() + i; });
        }
      }
    }

    // Four registers are added up at once: those of one stored row, or of several.
    constexpr Index kPitch = Index{kHeld} * kGroups;
#pragma GCC unroll 6
    for (Index m = 0; m < kDotRows; m += 4 / kHeld) {
      std::array<Vec, 4> four{};
#pragma GCC unroll 4
      for (Index i = 0; i < 4; ++i) {
        if (m + i / kHeld < kDotRows) four[i] = sums[m + i / kHeld][i % kHeld];
      }
      const Vec totals =
          sum_groups<kGroups>(four, [](Vec a, Vec b) { return add_sums(Reader::kFormat, a, b); });
      if (row + m < total)
        std::memcpy(c + (row + m) * kPitch, &totals, sizeof(float) * 4 * kGroups);
    }
  }
  shared = ahead;
}

/// Calls `body.operator()<groups_for(count)>()`.
template <int kGroups = 1, typename Body>
void with_groups(Index count, const Body& body) {
  if constexpr (Index{4} * kGroups < kMaxDotVectors) {
    if (groups_for(count) > kGroups) return with_groups<2 * kGroups>(count, body);
  }
  body.template operator()<kGroups>();
}

/// Vector v is held in register v % 4, in group v / 4.
template <typename Reader, int kGroups>
void spread_rows(const Source source, float* target) {
  constexpr Index kShare = kLanes / kGroups;
  const Index step = registers_for(source.count) * kLanes;
  for (Index v = 0; v < dot_work(source.count); ++v) {
    float* to = target + v % 4 * kLanes + v / 4 * kShare;
    for (Index value = 0; value < source.width; value += Reader::kValues) {
      std::array<float, kLanes> words{};
      if (v < source.count) {
        const std::byte* from = source.rows[v] + (source.first + value) * Reader::kSize;
        store(words.data(), Reader::read(from, source.width - value));
      }
      for (Index word = 0; word < kLanes; word += kShare, to += step) {
        std::memcpy(to, &words[word], kShare * sizeof(float));
      }
    }
  }
}

}  // namespace

Index dot_vector_words(Format format, Index count, Index width) {
  return dot_work(count) * round_up(words_for(format, width), kLanes);
}

void load_dot_vectors(Format format, const Source& source, float* target) {
  with_reader(format, source.dtype, [&]<typename Reader>() {
    with_groups(source.count, [&]<int kGroups>() { spread_rows<Reader, kGroups>(source, target); });
  });
}

void multiply(const Dots& dots, Prefetcher& ahead) {
  const auto read_with = [&]<typename Reader>() {
    if (dots.count == 1) return multiply_dots<Reader, 1, 1>(dots, ahead);
    if (dots.count == 2) return multiply_dots<Reader, 2, 1>(dots, ahead);
    if (dots.count == 3) return multiply_dots<Reader, 4, 1, 3>(dots, ahead);
    with_groups(dots.count, [&]<int kGroups>() { multiply_dots<Reader, 4, kGroups>(dots, ahead); });
  };
  const Source& first = dots.parts[0];
  if (!first.in_blocks) return with_reader(dots.format, first.dtype, read_with);
  with_block_codes(first.dtype,
                   [&]<DType kType>() { read_with.template operator()<BlockReader<kType>>(); });
}

}  // namespace latenta::cpu::LATENTA_ISA
