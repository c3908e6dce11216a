#include "cpu/attention/streams.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "cpu/load/rows.hpp"
#include "cpu/matmul/dots.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

constexpr Index kStreams = 8;

/// Rows are read in chunks of two vectors.
constexpr Index kChunk = Index{2} * kLanes;
using Chunk = std::array<Vec, 2>;

/// Of bfloat16, the first vector has the even channels, as that takes one instruction for each. As
/// pairs, it has them all.
template <DType kType, Format kFormat>
[[gnu::always_inline]] inline Chunk read_chunk(const std::byte* at) {
  if constexpr (kFormat == Format::kBFloat16Pair) {
    return {load(at)};
  } else if constexpr (kType == DType::kBFloat16) {
    const Vec pairs = load(at);
    return {first_of_pair(pairs), second_of_pair(pairs)};
  } else {
    return {load_values<kType>(at, kLanes),
            load_values<kType>(at + kLanes * size_of(kType), kLanes)};
  }
}

template <int... kLane>
Chunk even_and_odd(const Chunk& chunk, std::integer_sequence<int, kLane...> /*lanes*/) {
  return {__builtin_shufflevector(chunk[0], chunk[1], (2 * kLane)...),
          __builtin_shufflevector(chunk[0], chunk[1], (2 * kLane + 1)...)};
}

template <int... kLane>
Chunk interleaved(const Chunk& chunk, std::integer_sequence<int, kLane...> /*lanes*/) {
  return {__builtin_shufflevector(chunk[0], chunk[1], (kLane / 2 + kLane % 2 * kLanes)...),
          __builtin_shufflevector(chunk[0], chunk[1],
                                  (kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...)};
}

constexpr std::make_integer_sequence<int, kLanes> kAllLanes;

template <int kBy, int... kLane>
[[gnu::always_inline]] inline Vec fold(Vec a, Vec b, std::integer_sequence<int, kLane...> /*all*/) {
  return __builtin_shufflevector(a, b, ((kLane & kBy) == 0 ? kLane : kLane + kLanes)...) +
         __builtin_shufflevector(a, b,
                                 ((kLane & kBy) == 0 ? kLane + kBy : kLane - kBy + kLanes)...);
}

/// Lane i of the result is the sum of the lanes of sums[i].
template <int kBy = 1, std::size_t kCount>
[[gnu::always_inline]] inline Vec sum_each(const std::array<Vec, kCount>& sums) {
  if constexpr (kCount == 1) {
    return sums[0];
  } else {
    std::array<Vec, kCount / 2> halved;
#pragma GCC unroll 8
    for (std::size_t i = 0; i < kCount / 2; ++i)
      halved[i] = fold<kBy>(sums[2 * i], sums[2 * i + 1], kAllLanes);
    return sum_each<2 * kBy>(halved);
  }
}

/// The rows that the streams read in one step, and those that they prefetch meanwhile.
struct StreamStep {
  StreamStep(StreamedRows own, StreamedRows next, Index step, Index row_bytes)
      : first(step), apart(ceil_div(own.count, kStreams)) {
    Index later = step + std::min(ceil_div(kLeadOfStreams, row_bytes), apart);
    const bool goes_on = later >= apart && next.count > 0;
    const StreamedRows upcoming = goes_on ? next : own;
    const Index upcoming_apart = ceil_div(upcoming.count, kStreams);
    if (goes_on) later -= apart;
    for (Index m = 0; m < kStreams; ++m) {
      count += key(m) < own.count ? 1 : 0;
      rows[m] = own.rows[std::min(key(m), own.count - 1)];
      soon[m] = upcoming.rows[std::min(m * upcoming_apart + later, upcoming.count - 1)];
    }
  }

  [[nodiscard]] Index key(Index stream) const { return stream * apart + first; }

  template <DType kType, Format kFormat = Format::kFloat>
  [[nodiscard, gnu::always_inline]] Chunk read(Index stream, Index at, bool prefetches) const {
    if (prefetches) __builtin_prefetch(soon[stream] + at);
    if (prefetches && kChunk * size_of(kType) > kCacheLine)
      __builtin_prefetch(soon[stream] + at + kCacheLine);
    return read_chunk<kType, kFormat>(rows[stream] + at);
  }

  Index first;
  Index apart;
  Index count = 0;  ///< Of the streams that have a key left. The others repeat the last key.
  std::array<const std::byte*, kStreams> rows;
  std::array<const std::byte*, kStreams> soon;
};

/// The sums of a register tile become one vector of scores, for a few keys.
template <DType kType, Index kRows, Format kFormat = Format::kFloat>
[[gnu::noinline]] void score_step(const Block& block, const StreamStep& step) {
  constexpr Index kWords = words_for(kFormat, kChunk);
  constexpr Index kPitch = dot_work(kRows);
  constexpr Index kKeys = std::min(kLanes / kPitch, kStreams);
  const Index width = block.shape.key_widths[0];
  const Index count = step.count;
  const Index apart = step.apart * kPitch;
  for (Index head = 0; head < block.shape.heads; ++head) {
    const Band& band = block.all_bands[head];
    // Loading a part of a vector right after it was stored would stall.
    alignas(kCacheLine) std::array<float, kStreams * kPitch + kLanes> totals;
    for (Index first = 0; first < count; first += kKeys) {
      std::array<Vec, kLanes> sums{};
      const float* queries = band.queries;
      for (Index i = head * width; i < (head + 1) * width; i += kChunk, queries += kRows * kWords) {
        std::array<Chunk, kKeys> keys;
#pragma GCC unroll 8
        for (Index m = 0; m < kKeys; ++m)
          keys[m] = step.read<kType, kFormat>(first + m, i * size_of(kType), true);
#pragma GCC unroll 16
        for (Index j = 0; j < kWords / kLanes * kRows; ++j) {
          const Index row = j % kRows;
          const Vec query = in_register(load(queries + row * kWords + j / kRows * kLanes));
#pragma GCC unroll 8
          for (Index m = 0; m < kKeys; ++m)
            sums[m * kPitch + row] =
                multiply_add<kFormat>(keys[m][j / kRows], query, sums[m * kPitch + row]);
        }
      }
      store(&totals[first * kPitch], sum_each(sums));
    }
    float* scores = band.scores + step.first * kPitch;
    for (Index m = 0; m < count; ++m, scores += apart)
      std::memcpy(scores, &totals[m * kPitch], 4 * kPitch);
  }
}

/// Adds to rows [kFirst, kFirst + kRows) of `block.sums`, which is [head][chunk][row][kChunk].
template <DType kType, Index kAll, Index kFirst = 0>
[[gnu::noinline]] void accumulate_step(const Block& block, const StreamStep& step) {
  constexpr Index kRows = std::min<Index>(kAll - kFirst, kRegisters / 4);
  constexpr Index kPitch = dot_work(kAll);
  const Index width = block.shape.value_width;
  const Index count = step.count;
  const Index apart = step.apart * kPitch;
  float* kept = block.sums + kFirst * kChunk;
  for (Index head = 0; head < block.shape.heads; ++head) {
    const float* const scores = block.all_bands[head].scores + step.first * kPitch + kFirst;
    for (Index i = head * width; i < (head + 1) * width; i += kChunk, kept += kAll * kChunk) {
      std::array<Chunk, kRows> sums{};
      if (step.first > 0) {
#pragma GCC unroll 16
        for (Index j = 0; j < 2 * kRows; ++j) sums[j / 2][j % 2] = load(kept + j * kLanes);
      }
      const float* probabilities = scores;
      for (Index m = 0; m < count; ++m, probabilities += apart) {
        const Chunk values = step.read<kType>(m, i * size_of(kType), kFirst == 0);
#pragma GCC unroll 8
        for (Index row = 0; row < kRows; ++row) {
          const Vec probability = in_register(splat(probabilities[row]));
          sums[row] = {fma(probability, values[0], sums[row][0]),
                       fma(probability, values[1], sums[row][1])};
        }
      }
#pragma GCC unroll 16
      for (Index j = 0; j < 2 * kRows; ++j) store(kept + j * kLanes, sums[j / 2][j % 2]);
    }
  }
  if constexpr (kFirst + kRows < kAll) accumulate_step<kType, kAll, kFirst + kRows>(block, step);
}

using StepKernel = void (*)(const Block&, const StreamStep&);

/// Returns `choose.operator()<dtype, rows>()`.
template <typename Choose>
StepKernel kernel_for(DType dtype, Index rows, const Choose& choose) {
  StepKernel kernel = nullptr;
  with_dtype(dtype, [&]<DType kType>() {
    [&]<Index... kFewer>(std::integer_sequence<Index, kFewer...>) {
      kernel = std::array{choose.template operator()<kType, kFewer + 1>()...}[rows - 1];
    }(std::make_integer_sequence<Index, kMostStreamedRows>());
  });
  return kernel;
}

void run_steps(StepKernel kernel, const Block& block, StreamedRows own, StreamedRows next,
               Index head_bytes) {
  for (Index step = 0; step < ceil_div(own.count, kStreams); ++step)
    kernel(block, StreamStep(own, next, step, block.shape.heads * head_bytes));
}

bool is_streamed(const Storage& storage, Index width) {
  return !storage.has_codes() && storage.gap == 0 && !storage.of_parts && !storage.blocks &&
         width > 0 && width % kChunk == 0;
}

}  // namespace

bool reads_in_streams(const BlockShape& shape, Index rows) {
  return rows <= kMostStreamedRows && shape.separate_values && shape.key_widths[1] == 0 &&
         !shape.coded_queries && !shape.bias_dtype &&
         is_streamed(shape.key_storage, shape.key_widths[0]) &&
         is_streamed(shape.value_storage, shape.value_width);
}

void load_streamed_queries(const Block& block, const Band& band, float power) {
  const DType dtype = block.shape.query_dtype;
  const Format format = block.shape.score_format;
  float* target = band.queries;
  for (Index i = 0; i < block.shape.key_widths[0]; i += kChunk) {
    for (Index row = 0; row < band.rows; ++row, target += words_for(format, kChunk)) {
      const std::byte* at = block.rows->values[0][band.first_row + row] + i * size_of(dtype);
      const Chunk chunk{load_any(dtype, at, kLanes) * power,
                        load_any(dtype, at + kLanes * size_of(dtype), kLanes) * power};
      const auto [even, odd] = even_and_odd(chunk, kAllLanes);
      if (format == Format::kBFloat16Pair) {
        store(target, make_pair(even, odd));
      } else {
        store(target, block.shape.key_storage.dtype == DType::kBFloat16 ? Chunk{even, odd} : chunk);
      }
    }
  }
}

void score_streams(const Block& block, StreamedRows keys, StreamedRows next) {
  const DType dtype = block.shape.key_storage.dtype;
  const auto choose = [&]<DType kType, Index kRows>() {
    return block.shape.score_format == Format::kFloat
               ? &score_step<kType, kRows>
               : &score_step<kType, kRows, format_for(kType)>;
  };
  run_steps(kernel_for(dtype, block.all_bands->rows, choose), block, keys, next,
            block.shape.key_widths[0] * size_of(dtype));
}

void accumulate_streams(const Block& block, StreamedRows values, StreamedRows next,
                        const State& state, bool first) {
  const DType dtype = block.shape.value_storage.dtype;
  const Index width = block.shape.value_width;
  const auto choose = []<DType kType, Index kRows>() { return &accumulate_step<kType, kRows>; };
  run_steps(kernel_for(dtype, block.all_bands->rows, choose), block, values, next,
            width * size_of(dtype));

  const float* sums = block.sums;
  for (const Band& band : std::span(block.all_bands, block.shape.heads)) {
    for (Index i = 0; i < width; i += kChunk) {
      for (Index row = band.first_row; row < band.first_row + band.rows; ++row, sums += kChunk) {
        Chunk chunk{load(sums), load(sums + kLanes)};
        if (dtype == DType::kBFloat16) chunk = interleaved(chunk, kAllLanes);
        float* out = state.out + row * state.pitch + i;
        for (Index v = 0; v < 2; ++v, out += kLanes)
          store(out, first ? chunk[v] : fma(load(out), splat(block.rescale[row]), chunk[v]));
      }
    }
  }
}

}  // namespace latenta::cpu::LATENTA_ISA
