#include "cpu/matmul/matrix_unit.hpp"

#ifdef LATENTA_AMX

#include <algorithm>
#include <array>

namespace latenta::cpu::LATENTA_ISA {
namespace {

constexpr Index kSide = Index{2} * kLanes;

/// This holds B's last rows, followed by zeros up to a whole tile.
using Tail = std::array<float, kLanes * kSide>;

template <Format kFormat, int kDown, int kAcross>
void multiply_square(const Product& product, Index row, Index column, const Tail& tail,
                     Prefetcher& ahead) {
  using Unit = Tiles<kFormat == Format::kIntegers, kDown, kAcross>;
  const Pace pace = ahead.pace_for(Index{kDown} * kAcross * kLanes * kLanes);
  const float* a = product.a + row * product.a_pitch;
  finish_stores();
  Unit::clear();
  for (Index word = 0; word < product.depth; word += kLanes) {
    if (word + kLanes <= product.depth) {
      Unit::load_b(product.b + word * product.b_pitch + column, product.b_pitch);
    } else {
      Unit::load_b(tail.data(), kSide);
    }
    for (Index term = 0; term < product.terms; ++term)
      Unit::multiply(a + term * kTermWords + word, product.a_pitch);
    ahead.step(pace);
  }

  alignas(kCacheLine) std::array<float, kSide * kSide> sums;
  Unit::store(sums.data(), kSide);
  for (Index m = 0; m < std::min(Index{kDown} * kLanes, product.rows - row); ++m) {
    std::array<std::array<Vec, kAcross>, 1> one{load<std::array<Vec, kAcross>>(&sums[m * kSide])};
    write_sums<kFormat>(product, row + m, column, one);
  }
}

template <Format kFormat, int kAcross>
void multiply_squares(const Product& product, Index column, Prefetcher& ahead) {
  alignas(kCacheLine) Tail tail;
  const Index whole = product.depth / kLanes * kLanes;
  for (Index i = 0; whole < product.depth && i < kLanes; ++i) {
    using Row = std::array<Vec, kAcross>;
    const Index word = whole + i;
    store(&tail[i * kSide],
          word < product.depth ? load<Row>(product.b + word * product.b_pitch + column) : Row{});
  }
  for (Index row = 0; row < product.rows; row += kSide) {
    if (product.rows - row > kLanes) {
      multiply_square<kFormat, 2, kAcross>(product, row, column, tail, ahead);
    } else {
      multiply_square<kFormat, 1, kAcross>(product, row, column, tail, ahead);
    }
  }
}

template <Format kFormat>
void multiply_as(const Product& product, Prefetcher& ahead) {
  for (Index column = 0; column < product.columns; column += kSide) {
    if (product.columns - column > kLanes) {
      multiply_squares<kFormat, 2>(product, column, ahead);
    } else {
      multiply_squares<kFormat, 1>(product, column, ahead);
    }
  }
}

/// Adds `sums` [rows][kPackedColumns] to C, or stores them there.
void add_to_sums(const PanelProduct& product, Range rows, const float* sums) {
  for (Index m = rows.begin; m < rows.end; ++m) {
    for (Index n = 0; n < kPackedColumns; n += kLanes, sums += kLanes) {
      float* to = product.c + m * product.c_pitch + n;
      store(to, product.accumulate ? add_sums(product.format, load(to), load(sums)) : load(sums));
    }
  }
}

}  // namespace

void multiply_on_tiles(const Product& product, Prefetcher& ahead) {
  if (product.format == Format::kIntegers) {
    multiply_as<Format::kIntegers>(product, ahead);
  } else {
    multiply_as<Format::kBFloat16Pair>(product, ahead);
  }
}

void multiply_on_tiles(const PanelProduct& piece, const std::byte* next, float* buffer) {
  const Index words = words_for(piece.format, piece.depth);
  PrefetchList list;
  list.add(next, piece.depth * kPackedColumns * size_of(piece.b_dtype));
  Prefetcher ahead =
      list.spread_over(round_up(piece.rows, kLanes) * words * kPackedColumns / kLanes);
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): `multiply_on_tiles` only reads it
  auto* b = const_cast<float*>(reinterpret_cast<const float*>(words_of_panel(piece, buffer)));
  const Index block = piece.factors == nullptr ? words : words_for(piece.format, kWeightBlock);

  // Threads may share a sum piece by piece, so a piece's blocks are added up before they are added
  // to C.
  alignas(kCacheLine) std::array<float, kSide * kPackedColumns> totals;
  alignas(kCacheLine) std::array<float, kPackedColumns> factors;
  for (Index row = 0; row < piece.rows; row += kSide) {
    const Index rows = std::min(kSide, piece.rows - row);
    for (Index word = 0; word < words; word += block) {
      if (piece.factors != nullptr) factors.fill(piece.factors[word / block]);
      multiply_on_tiles({.format = piece.format,
                         .rows = rows,
                         .columns = kPackedColumns,
                         .depth = std::min(block, words - word),
                         .a = reinterpret_cast<const float*>(piece.a + row * piece.a_pitch) + word,
                         .a_pitch = piece.a_pitch / 4,
                         .b = b + word * kPackedColumns,
                         .b_pitch = kPackedColumns,
                         .c = totals.data(),
                         .c_pitch = kPackedColumns,
                         .accumulate = word > 0,
                         .column_factors = piece.factors == nullptr ? nullptr : factors.data()},
                        ahead);
    }
    add_to_sums(piece, {row, row + rows}, totals.data());
  }
}

void split_into_terms(const float* values, Index depth, Index pitch, int terms, float* a) {
  for (Index row = 0; row < pitch; row += kLanes) {
    for (Index first = 0; first < depth; first += kSide) {
      std::array<Vec, kSide> rest{};
      for (Index i = 0; i < std::min(kSide, depth - first); ++i)
        rest[i] = load(values + (first + i) * pitch + row);
      for (Index term = 0; term < terms; ++term) {
        std::array<Vec, kLanes> square{};
        for (Index i = 0; i < kLanes; ++i) {
          const Vec even = round_to_bfloat16(rest[2 * i]);
          const Vec odd = round_to_bfloat16(rest[2 * i + 1]);
          square[i] = make_pair(even, odd);
          rest[2 * i] -= even;
          rest[2 * i + 1] -= odd;
        }
        transpose(square);
        for (Index i = 0; i < kLanes; ++i)
          store(a + (row + i) * kRowPitch + term * kTermWords + first / 2, square[i]);
      }
    }
  }
}

}  // namespace latenta::cpu::LATENTA_ISA

#endif
