#include "cpu/matmul/microkernel.hpp"

#include <algorithm>
#include <array>
#include <type_traits>

#include "cpu/load/readers.hpp"
#include "cpu/matmul/matrix_unit.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

// These are the layouts of A, each for kRows rows. `at` returns a row's current word.

template <int kRows>
struct RowMajor {
  RowMajor(const Product& product, Index row) : a(product.a + row * kRowPitch) {}
  [[nodiscard]] const void* at(Index m) const { return a + m * kRowPitch; }
  void advance() { ++a; }

  const float* a;
};

template <int kRows>
struct WordMajor {
  WordMajor(const Product& product, Index row) : a(product.a + row), step(product.a_step) {}
  [[nodiscard]] const void* at(Index m) const { return a + m; }
  void advance() { a += step; }

  const float* a;
  Index step;
};

template <int kRows>
struct InPlace {
  InPlace(const Product& product, Index row) {
    std::copy_n(product.a_rows + row, kRows, rows.begin());
  }
  [[nodiscard]] const void* at(Index m) const { return rows[m] + offset; }
  void advance() { offset += 4; }

  std::array<const std::byte*, kRows> rows;
  Index offset = 0;
};

template <int kRows>
struct InPlaceByStrip : InPlace<kRows> {
  InPlaceByStrip(const Product& product, Index row)
      : InPlace<kRows>(product, row), gap(product.a_gap) {}

  void advance() {
    this->offset += 4;
    if (this->offset % kStrip != 0) return;
    this->offset += gap;
#pragma GCC unroll 4
    for (Index m = 0; m < kRows; m += 2)
      __builtin_prefetch(this->rows[m] + this->offset + kStrip + gap);
  }

  Index gap;
};

/// The tallest register tile for each width in vectors: its sums, one row of B and one value of A
/// fill the registers. Two multiply-add ports of latency 4 to 6 need 8 to 12 independent sums.
constexpr std::array<int, 5> kTallest =
    kRegisters == 32 ? std::array{0, 16, 8, 8, 6} : std::array{0, 12, 6, 4, 2};

/// Rows that are read in place each take a register for their address.
template <template <int> typename A>
constexpr int tallest_for(int vectors) {
  return std::min(kTallest[vectors], std::is_base_of_v<InPlace<1>, A<1>> ? 8 : 16);
}

/// Stands in for a reader when B is laid out already.
template <Format kLaidOutAs>
struct LaidOut {
  static constexpr Format kFormat = kLaidOutAs;
};

template <typename Reader>
constexpr bool kLoads = !std::is_same_v<Reader, LaidOut<Reader::kFormat>>;

template <typename Reader>
constexpr bool kReadsValues = requires { requires Reader::kSize > 1; };

template <typename Reader>
constexpr bool kReadsStrips = false;
template <typename Reader>
constexpr bool kReadsStrips<InStrips<Reader>> = true;

/// With a reader, this takes B from stored rows. With kKeepsB, it also lays B out for later tiles.
template <typename Reader, template <int> typename A, int kRows, int kVectors, bool kKeepsB = true>
[[gnu::noinline]] void multiply_tile(const Product& product, const Source* source, Index row,
                                     Index column, Prefetcher& shared) {
  constexpr Format kFormat = Reader::kFormat;
  const Index b_pitch = product.b_pitch;
  A<kRows> a(product, row);
  float* b = product.b + column;
  std::array<std::array<Vec, kVectors>, kRows> sums{};

  const auto step = [&](const std::array<Vec, kVectors>& b_row) __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (Index m = 0; m < kRows; ++m) multiply_add_row<kFormat>(a.at(m), b_row, sums[m]);
    a.advance();
    b += b_pitch;
  };

  // An iteration has `kSteps` steps. Low tiles that read stored rows need the most from memory.
  constexpr int kLoadingRequests = std::clamp(kVectors * kLanes / 16, 1, kRows <= 4 ? 4 : 2);
  constexpr int kRequests = kLoads<Reader> ? kLoadingRequests : 1;
  Prefetcher ahead = shared;
  const auto walk = [&]<Index kSteps>(std::integral_constant<Index, kSteps> /*steps*/, Pace pace,
                                      const auto& next_row) __attribute__((always_inline)) {
    Index left = product.depth;
    while (left >= kSteps) {
      Turns turns = ahead.take(pace, left / kSteps);
      if (turns.count == 0) break;
      for (left -= kSteps * turns.count; turns.count > 0; --turns.count) {
        turns.template step<kRequests>();
#pragma GCC unroll 4
        for (Index i = 0; i < kSteps; ++i) step(next_row());
      }
    }
    for (; left > 0; --left) step(next_row());
  };

  if constexpr (kLoads<Reader>) {
    constexpr bool kScales =
        Reader::kSize == 1 && kFormat == Format::kFloat && !kReadsBlocks<Reader>;
    constexpr Index kBytes = kVectors * Reader::kValues * Reader::kSize;
    constexpr Index kWork =
        Index{kRows} * kVectors +
        (kScales || kReadsBlocks<Reader> ? work_to_widen(kBytes) : work_to_load(kBytes));
    const std::byte* const* rows = source->rows;
    const Index first = source->first + column;
    const std::byte* const* scales = source->scales.rows;
    const Index place = kScales ? source->first_scale() : 0;
    const Index next = kStrip + source->gap;
    const Index start = across_strips(first * Reader::kSize, source->gap);
    walk(std::integral_constant<Index, 1>(), ahead.pace_for(kWork, kRequests, kBytes),
         [&]() __attribute__((always_inline)) {
           std::array<Vec, kVectors> b_row{};
           if constexpr (kReadsStrips<Reader>) {
             b_row = Reader::template across<kVectors>(rows, start, next);
           } else {
             b_row = Reader::template across<kVectors>(rows, first);
           }
           rows += values_per_word(kFormat);
           if constexpr (kScales) {
             const Vec scale = splat(read<float>(*scales++ + place) * Reader::kUnit);
#pragma GCC unroll 4
             for (Vec& values : b_row) values *= scale;
           }
           if constexpr (kKeepsB) {
#pragma GCC unroll 4
             for (Index v = 0; v < kVectors; ++v) store(b + v * kLanes, b_row[v]);
           }
           return b_row;
         });
  } else {
    // At most a line every 16 multiply-adds is prefetched: a core cannot draw more from memory.
    constexpr Index kSteps = std::clamp(24 / kRows / kVectors, 1, 4);
    walk(std::integral_constant<Index, kSteps>(),
         ahead.pace_for(kSteps * kRows * kVectors, kRequests),
         [&]() __attribute__((always_inline)) {
           std::array<Vec, kVectors> b_row{};
#pragma GCC unroll 4
           for (Index v = 0; v < kVectors; ++v) b_row[v] = load(b + v * kLanes);
           return b_row;
         });
  }
  shared = ahead;

  write_sums<kFormat>(product, row, column, sums);
}

/// Covers the rows from `row` on, with tiles of kRows and then of smaller powers of two.
template <typename Reader, template <int> typename A, int kVectors,
          int kRows = tallest_for<A>(kVectors)>
void multiply_strip(const Product& product, const Source* source, Index row, Index column,
                    Prefetcher& ahead) {
  // Two tiles of four rows keep the ports busier than tiles of six and two.
  for (; row + kRows <= product.rows && (kRows != 6 || product.rows - row != 8); row += kRows) {
    multiply_tile<Reader, A, kRows, kVectors>(product, source, row, column, ahead);
    if constexpr (kLoads<Reader>) {
      return multiply_strip<LaidOut<Reader::kFormat>, A, kVectors>(product, nullptr, kRows, column,
                                                                   ahead);
    }
  }
  if constexpr (kRows > 1) {
    constexpr int kFewer = std::bit_floor(unsigned{kRows - 1});
    multiply_strip<Reader, A, kVectors, kFewer>(product, source, row, column, ahead);
  }
}

/// One token, or one query's group of heads, is a single tile, which need not keep B.
template <typename Reader, template <int> typename A, int kRows = 1>
bool multiply_alone(const Product& product, const Source* source, Prefetcher& ahead) {
  if (product.rows == kRows) {
    constexpr int kVectors = kRows <= kTallest[4] ? 4 : 2;
    for (Index column = 0; column < kPanel; column += Index{kVectors} * kLanes)
      multiply_tile<Reader, A, kRows, kVectors, false>(product, source, 0, column, ahead);
    return true;
  }
  if constexpr (kRows < kTallest[2] && (kReadsValues<Reader> || kReadsBlocks<Reader>) &&
                std::is_same_v<A<1>, WordMajor<1>>) {
    return multiply_alone<Reader, A, kRows + 1>(product, source, ahead);
  } else {
    return false;
  }
}

template <typename Reader, template <int> typename A>
void multiply_strips(const Product& product, const Source* source, Prefetcher& ahead) {
  if constexpr (kLoads<Reader>) {
    if (!product.shares_b && multiply_alone<Reader, A>(product, source, ahead)) return;
  }
  // With 16 registers, four vectors pay only if there are too few rows for a tall tile.
  const Index widest = kRegisters == 32 || product.rows <= kTallest[4] ? 4 : 2;
  for (Index column = 0; column < product.columns; column += widest * kLanes) {
    const Index vectors = std::min(widest, ceil_div(product.columns - column, kLanes));
    if (vectors == 4) {
      multiply_strip<Reader, A, 4>(product, source, 0, column, ahead);
    } else if constexpr (kLoads<Reader>) {  // A panel that is being loaded is always whole.
      if constexpr (kRegisters < 32)
        multiply_strip<Reader, A, 2>(product, source, 0, column, ahead);
    } else if (vectors == 3) {
      multiply_strip<Reader, A, 3>(product, source, 0, column, ahead);
    } else if (vectors == 2) {
      multiply_strip<Reader, A, 2>(product, source, 0, column, ahead);
    } else {
      multiply_strip<Reader, A, 1>(product, source, 0, column, ahead);
    }
  }
}

template <typename Reader>
void multiply_with(const Product& product, const Source* source, Prefetcher& ahead) {
  if (product.a_step == 0) {
    multiply_strips<Reader, RowMajor>(product, source, ahead);
  } else {
    multiply_strips<Reader, WordMajor>(product, source, ahead);
  }
}

}  // namespace

void multiply(const Product& product, Prefetcher& ahead) {
  if (product.format == Format::kFloat) {
    multiply_with<LaidOut<Format::kFloat>>(product, nullptr, ahead);
  } else if constexpr (kHasMatrixUnit) {
    multiply_on_tiles(product, ahead);
  } else if (product.format == Format::kIntegers) {
    multiply_strips<LaidOut<Format::kIntegers>, RowMajor>(product, nullptr, ahead);
  } else if constexpr (kBFloat16Format != Format::kFloat) {
    if (product.a_gap > 0)
      return multiply_strips<LaidOut<kBFloat16Format>, InPlaceByStrip>(product, nullptr, ahead);
    if (product.a_rows != nullptr)
      return multiply_strips<LaidOut<kBFloat16Format>, InPlace>(product, nullptr, ahead);
    multiply_with<LaidOut<kBFloat16Format>>(product, nullptr, ahead);
  }
}

void load_and_multiply(const Source& rows, const Product& product, Prefetcher& ahead) {
  const auto read_with = [&]<typename Reader>() {
    if constexpr (Reader::kSize <= 2) {
      if (rows.gap > 0) return multiply_strips<InStrips<Reader>, WordMajor>(product, &rows, ahead);
    }
    multiply_with<Reader>(product, &rows, ahead);
  };
  const bool whole = rows.width == kPanel &&
                     rows.count == product.depth * values_per_word(product.format) &&
                     !on_matrix_unit(product.format) && rows.dtype != DType::kFloat8E4M3Fnuz;
#ifdef LATENTA_BFLOAT16_DOT
  if (!kHasMatrixUnit && whole && product.format == Format::kBFloat16Pair &&
      size_of(rows.dtype) == 1) {
    return with_byte_dtype(rows.dtype, [&]<DType kType>() {
      if constexpr (!kHasMatrixUnit) read_with.template operator()<CodeReader<kType>>();
    });
  }
#endif
  if (whole && rows.in_blocks && product.a_step > 0) {
    with_block_codes(rows.dtype, [&]<DType kType>() {
      multiply_strips<BlockReader<kType>, WordMajor>(product, &rows, ahead);
    });
  } else if (whole && rows.is_scaled() && rows.has_one_scale()) {
    with_byte_dtype(rows.dtype,
                    [&]<DType kType>() { read_with.template operator()<ScaledReader<kType>>(); });
  } else if (whole && size_of(rows.dtype) > 1) {
    with_reader(product.format, rows.dtype, [&]<typename Reader>() {
      if constexpr (Reader::kSize > 1 && !on_matrix_unit(Reader::kFormat))
        read_with.template operator()<Reader>();
    });
  } else {
    load_panel(product.format, rows, product.b, ahead);
    multiply(product, ahead);
  }
}

}  // namespace latenta::cpu::LATENTA_ISA
