#include "cpu/blocks/microkernel.hpp"

#include <algorithm>
#include <array>
#include <type_traits>

#include "cpu/blocks/matrix_unit.hpp"
#include "cpu/blocks/readers.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// The tallest register tile for each width in vectors: its sums, one row of B and one value of A
/// fill the registers. Two multiply-add ports of latency 4 to 6 need 8 to 12 independent sums.
constexpr std::array<int, 5> kTallest =
    kRegisters == 32 ? std::array{0, 16, 8, 8, 6} : std::array{0, 12, 6, 4, 2};

/// Stands in for a reader when B is laid out already.
template <Format kLaidOutAs>
struct LaidOut {
  static constexpr Format kFormat = kLaidOutAs;
};

template <typename Reader>
constexpr bool kLoads = !std::is_same_v<Reader, LaidOut<Reader::kFormat>>;

template <typename Reader, bool kRowMajorA, int kRows, int kVectors>
[[gnu::noinline]] void multiply_tile(const Product& product, const Source* source, Index row,
                                     Index column, Prefetcher& shared) {
  constexpr Format kFormat = Reader::kFormat;
  constexpr Index kRowStep = kRowMajorA ? kRowPitch : 1;
  const Index a_step = kRowMajorA ? 1 : product.a_step;
  const Index b_pitch = product.b_pitch;
  const float* a = product.a + row * kRowStep;
  float* b = product.b + column;
  std::array<std::array<Vec, kVectors>, kRows> sums{};

  const auto step = [&](const std::array<Vec, kVectors>& b_row) __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (Index m = 0; m < kRows; ++m) {
      const Vec a_value = splat(a[m * kRowStep]);
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v) {
        sums[m][v] = multiply_add<kFormat>(a_value, b_row[v], sums[m][v]);
      }
    }
    a += a_step;
    b += b_pitch;
  };

  Index left = product.depth;
  Prefetcher ahead = shared;
  if constexpr (kLoads<Reader>) {
    const std::byte* const* rows = source->rows;
    const Index first = source->first + column;
    const Index bytes = kVectors * Reader::kValues * Reader::kSize;
    const Pace pace =
        ahead.pace_for(Index{kRows} * kVectors + (Reader::kSize == 1 && kFormat == Format::kFloat
                                                      ? work_to_widen(bytes)
                                                      : work_to_load(bytes)));
    constexpr bool kScales = Reader::kSize == 1 && kFormat == Format::kFloat;
    const std::byte* const* scales = source->scales.rows;
    const Index place = kScales ? source->first_scale() : 0;
    for (; left > 0; --left, rows += values_per_word(kFormat)) {
      ahead.step(pace);
      auto b_row = Reader::template across<kVectors>(rows, first);
      if constexpr (kScales) {
        const Vec scale = splat(read<float>(*scales++ + place) * Reader::kUnit);
#pragma GCC unroll 4
        for (Vec& values : b_row) values *= scale;
      }
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v) store(b + v * kLanes, b_row[v]);
      step(b_row);
    }
  } else {
    const auto next_row = [&]() __attribute__((always_inline)) {
      std::array<Vec, kVectors> b_row{};
#pragma GCC unroll 4
      for (Index v = 0; v < kVectors; ++v) b_row[v] = load(b + v * kLanes);
      return b_row;
    };
    // At most a line every 16 multiply-adds is prefetched: a core cannot draw more from memory.
    constexpr Index kSteps = std::clamp(24 / kRows / kVectors, 1, 4);
    const Index stride = ahead.stride_for(kSteps * kRows * kVectors);
    for (; left >= kSteps && ahead.step(stride); left -= kSteps) {
#pragma GCC unroll 4
      for (Index i = 0; i < kSteps; ++i) step(next_row());
    }
    for (; left > 0; --left) step(next_row());
  }
  shared = ahead;

  const Epilogue<kFormat> epilogue(product);
#pragma GCC unroll 16
  for (Index m = 0; m < kRows; ++m) epilogue.write(row + m, column, sums[m]);
}

/// Covers the rows from `row` on: with tiles of kRows, then of smaller powers of two.
template <typename Reader, bool kRowMajorA, int kVectors, int kRows = kTallest[kVectors]>
void multiply_strip(const Product& product, const Source* source, Index row, Index column,
                    Prefetcher& ahead) {
  // Four and four keep the ports busier than six and two.
  for (; row + kRows <= product.rows && (kRows != 6 || product.rows - row != 8); row += kRows) {
    multiply_tile<Reader, kRowMajorA, kRows, kVectors>(product, source, row, column, ahead);
    if constexpr (kLoads<Reader>) {
      return multiply_strip<LaidOut<Reader::kFormat>, kRowMajorA, kVectors>(product, nullptr, kRows,
                                                                            column, ahead);
    }
  }
  if constexpr (kRows > 1) {
    constexpr int kFewer = std::bit_floor(unsigned{kRows - 1});
    multiply_strip<Reader, kRowMajorA, kVectors, kFewer>(product, source, row, column, ahead);
  }
}

template <typename Reader, bool kRowMajorA>
void multiply_strips(const Product& product, const Source* source, Prefetcher& ahead) {
  // With 16 registers, four vectors pay only if there are too few rows for a tall tile.
  const Index widest = kRegisters == 32 || product.rows <= kTallest[4] ? 4 : 2;
  for (Index column = 0; column < product.columns; column += widest * kLanes) {
    const Index vectors = std::min(widest, ceil_div(product.columns - column, kLanes));
    if (vectors == 4) {
      multiply_strip<Reader, kRowMajorA, 4>(product, source, 0, column, ahead);
    } else if constexpr (kLoads<Reader>) {  // Then the panel is whole
      if constexpr (kRegisters < 32)
        multiply_strip<Reader, kRowMajorA, 2>(product, source, 0, column, ahead);
    } else if (vectors == 3) {
      multiply_strip<Reader, kRowMajorA, 3>(product, source, 0, column, ahead);
    } else if (vectors == 2) {
      multiply_strip<Reader, kRowMajorA, 2>(product, source, 0, column, ahead);
    } else {
      multiply_strip<Reader, kRowMajorA, 1>(product, source, 0, column, ahead);
    }
  }
}

template <typename Reader>
void multiply_with(const Product& product, const Source* source, Prefetcher& ahead) {
  if (product.a_step == 0) {
    multiply_strips<Reader, true>(product, source, ahead);
  } else {
    multiply_strips<Reader, false>(product, source, ahead);
  }
}

}  // namespace

void multiply(const Product& product, Prefetcher& ahead) {
  if (product.format == Format::kFloat) {
    multiply_with<LaidOut<Format::kFloat>>(product, nullptr, ahead);
  } else if constexpr (kHasMatrixUnit) {
    multiply_on_tiles(product, ahead);
  } else if (product.format == Format::kIntegers) {
    multiply_strips<LaidOut<Format::kIntegers>, true>(product, nullptr, ahead);
  } else {
    multiply_with<LaidOut<kBFloat16Format>>(product, nullptr, ahead);
  }
}

void load_and_multiply(const Source& rows, const Product& product, Prefetcher& ahead) {
  const bool whole = rows.width == kPanel &&
                     rows.count == product.depth * values_per_word(product.format) &&
                     !on_matrix_unit(product.format);
#ifdef LATENTA_BFLOAT16_DOT
  if (!kHasMatrixUnit && whole && product.format == Format::kBFloat16Pair &&
      size_of(rows.dtype) == 1) {
    return with_byte_dtype(rows.dtype, [&]<DType kType>() {
      if constexpr (!kHasMatrixUnit) multiply_with<CodeReader<kType>>(product, &rows, ahead);
    });
  }
#endif
  if (whole && rows.is_scaled() && rows.has_one_scale()) {
    with_byte_dtype(rows.dtype, [&]<DType kType>() {
      multiply_with<ScaledReader<kType>>(product, &rows, ahead);
    });
  } else if (whole && size_of(rows.dtype) > 1) {
    with_reader(product.format, rows.dtype, [&]<typename Reader>() {
      if constexpr (Reader::kSize > 1 && !on_matrix_unit(Reader::kFormat))
        multiply_with<Reader>(product, &rows, ahead);
    });
  } else {
    load_panel(product.format, rows, product.b, ahead);
    multiply(product, ahead);
  }
}

}  // namespace latenta::cpu::LATENTA_ISA
