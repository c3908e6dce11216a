#include "cpu/blocks/panels.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "cpu/blocks/panel_readers.hpp"
#include "cpu/blocks/prefetch.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// How far a stream is prefetched ahead: what memory delivers in its latency, several times over.
const Index kStreamLead = std::getenv("T_LEAD") ? std::atoi(std::getenv("T_LEAD")) : 8192;
const Index kStreamBlock = std::getenv("T_BLOCK") ? std::atoi(std::getenv("T_BLOCK")) : 128;

/// The tallest register tile, and the width of one that is `rows` tall.
template <typename Reader>
constexpr int kTallestTile = Reader::kSums == 16 ? 8 : 6;

template <typename Reader>
constexpr int vectors_for(int rows) {
  return std::min<int>(
      {static_cast<int>(std::bit_floor(static_cast<unsigned>(Reader::kSums / rows))),
       kPackedColumns / kLanes, 8});
}

/// Asks for memory in even steps, without a branch. An address past the weights does no harm.
struct ReadAhead {
  [[gnu::always_inline]] void step() {
    prefetch_line(reinterpret_cast<const void*>(address));  // NOLINT(performance-no-int-to-ptr)
    address += stride;
  }

  std::uintptr_t address;
  Index stride;
};

/// Requests for each line of the panel: as many as the tile reads cache lines there, so that it
/// keeps up with itself. The tall tile of plain words never runs alone.
template <typename Reader>
constexpr int requests_for(int rows) {
  const auto lines = static_cast<int>(
      ceil_div(Index{vectors_for<Reader>(rows)} * kLanes * Reader::kBytes, kCacheLine));
  return rows == 6 && lines == 4 ? 2 : lines;
}

template <int kRows, int kVectors>
using TileSums = std::array<std::array<Vec, kVectors>, kRows>;

template <typename Reader, int kRows, int kVectors>
[[gnu::always_inline]] inline TileSums<kRows, kVectors> sum_lines(
    const std::array<const std::byte*, kRows>& a, const std::byte* b, Range lines,
    ReadAhead& ahead) {
  TileSums<kRows, kVectors> sums{};
  b += lines.begin * kPackedColumns * Reader::kBytes;
  for (Index line = lines.begin; line < lines.end; ++line, b += kPackedColumns * Reader::kBytes) {
#pragma GCC unroll 4
    for (int i = 0; i < requests_for<Reader>(kRows); ++i) ahead.step();
#pragma GCC unroll 2
    for (int word = 0; word < Reader::kWords; ++word) {
      const auto weights = Reader::template read<kVectors>(b, word);
#pragma GCC unroll 8
      for (Index m = 0; m < kRows; ++m) {
        const Vec value = splat(read<float>(a[m] + 4 * (line * Reader::kWords + word)));
#pragma GCC unroll 8
        for (Index v = 0; v < kVectors; ++v)
          sums[m][v] = multiply_add<Reader::kFormat>(value, weights[v], sums[m][v]);
      }
    }
  }
  return sums;
}

/// Past the last row, it is read again and its sums are dropped.
template <typename Reader, int kRows>
[[gnu::noinline]] void multiply_panel_tile(const PanelProduct& product, Index row, Index column,
                                           ReadAhead& shared) {
  constexpr int kVectors = vectors_for<Reader>(kRows);
  constexpr Index kLineValues = Reader::kWords * values_per_word(Reader::kFormat);
  std::array<const std::byte*, kRows> a{};
#pragma GCC unroll 8
  for (Index m = 0; m < kRows; ++m)
    a[m] = product.a + std::min(row + m, product.rows - 1) * product.a_pitch;
  const std::byte* b = product.b + column * Reader::kBytes;
  const Index lines = product.depth / kLineValues;
  const float* factors = product.factors;
  const Index block = factors == nullptr ? lines : kWeightBlock / kLineValues;

  ReadAhead ahead = shared;
  TileSums<kRows, kVectors> totals;
  for (Index line = 0; line < lines; line += block) {
    auto sums =
        sum_lines<Reader, kRows, kVectors>(a, b, {line, std::min(line + block, lines)}, ahead);
    if (factors != nullptr) {
      const Vec factor = splat(*factors++);
#pragma GCC unroll 24
      for (Index i = 0; i < Index{kRows} * kVectors; ++i) {
        Vec& sum = sums[i / kVectors][i % kVectors];
        sum = line == 0 ? sum * factor : fma(sum, factor, totals[i / kVectors][i % kVectors]);
      }
    }
#pragma GCC unroll 24
    for (Index i = 0; i < Index{kRows} * kVectors; ++i)
      totals[i / kVectors][i % kVectors] = sums[i / kVectors][i % kVectors];
    asm("" : "+m"(totals));  // The compiler would keep some in registers, and spill sums for them.
  }
  shared = ahead;

  const bool accumulate = product.accumulate;
  const Index pitch = product.c_pitch;
  float* c = product.c + row * pitch + column;
  for (Index m = 0, end = std::min<Index>(kRows, product.rows - row); m < end; ++m, c += pitch) {
#pragma GCC unroll 4
    for (Index v = 0; v < kVectors; v += 2) {
      const auto two = Reader::in_order(totals[m][v], totals[m][v + 1]);
      for (Index i = 0; i < 2; ++i) {
        float* to = c + (v + i) * kLanes;
        store(to, accumulate ? add_sums(Reader::kFormat, load(to), two[i]) : two[i]);
      }
    }
  }
}

/// The next tile's rows, of those that are left. Four and four keep the ports busier than six and
/// two.
template <typename Reader>
constexpr int height_for(Index left) {
  if (left <= 2) return static_cast<int>(left);
  return left <= 4 || (kTallestTile<Reader> == 6 && (left == 7 || left == 8))
             ? 4
             : kTallestTile<Reader>;
}

/// Bytes between requests, for the tiles to ask for `bytes` in each line that they multiply.
template <typename Reader>
Index stride_for(Index rows, Index bytes) {
  Index requests = 0;
  for (Index left = rows; left > 0; left -= height_for<Reader>(left)) {
    const int height = height_for<Reader>(left);
    requests +=
        kPackedColumns / kLanes / vectors_for<Reader>(height) * requests_for<Reader>(height);
  }
  return std::min(ceil_div(bytes, requests), kCacheLine);
}

template <typename Reader>
void multiply_panel_tiles(const PanelProduct& product, ReadAhead ahead) {
  const auto across = [&]<int kRows>(Index row, std::integral_constant<int, kRows> /*rows*/) {
    for (Index column = 0; column < kPackedColumns;
         column += Index{vectors_for<Reader>(kRows)} * kLanes)
      multiply_panel_tile<Reader, kRows>(product, row, column, ahead);
  };
  for (Index row = 0; row < product.rows; row += height_for<Reader>(product.rows - row)) {
    switch (height_for<Reader>(product.rows - row)) {
      case 1:
        across(row, std::integral_constant<int, 1>());
        break;
      case 2:
        across(row, std::integral_constant<int, 2>());
        break;
      case 4:
        across(row, std::integral_constant<int, 4>());
        break;
      default:
        across(row, std::integral_constant<int, kTallestTile<Reader>>());
    }
  }
}

template <typename Reader>
void stream_with(const PanelProduct& whole) {
  constexpr Index kLineBytes = kPackedColumns * Reader::kBytes;
  const Index stride = stride_for<Reader>(whole.rows, kLineBytes);
  const auto ahead_of = [&](const std::byte* b) {
    return ReadAhead{reinterpret_cast<std::uintptr_t>(b) + kStreamLead, stride};
  };
  const int height = height_for<Reader>(whole.rows);
  if (whole.rows <= height && Index{vectors_for<Reader>(height)} * kLanes == kPackedColumns)
    return multiply_panel_tiles<Reader>(whole, ahead_of(whole.b));

  // Several tiles take turns at a block that stays in L1.
  alignas(kCacheLine) std::array<float, kMostStreamedRows * kPackedColumns> sums;
  PanelProduct block = whole;
  block.c = sums.data();
  block.c_pitch = kPackedColumns;
  for (Index first = 0; first < whole.depth; first += kStreamBlock) {
    block.depth = std::min(kStreamBlock, whole.depth - first);
    block.a = whole.a + 4 * words_for(Reader::kFormat, first);
    block.b = whole.b + first * kPackedColumns * size_of(whole.b_dtype);
    if (whole.factors != nullptr) block.factors = whole.factors + first / kWeightBlock;
    block.accumulate = first > 0;
    multiply_panel_tiles<Reader>(block, ahead_of(block.b));
  }
  add_to_sums(whole, {0, whole.rows}, sums.data());
}

template <typename Reader>
void widen_panel(const std::byte* b, Index lines, float* to) {
  for (Index line = 0; line < lines; ++line, b += kPackedColumns * Reader::kBytes) {
#pragma GCC unroll 2
    for (int word = 0; word < Reader::kWords; ++word, to += kPackedColumns) {
#pragma GCC unroll 4
      for (Index n = 0; n < kPackedColumns; n += Index{2} * kLanes) {
        const auto [first, second] = Reader::template read<2>(b + n * Reader::kBytes, word);
        const auto two = Reader::in_order(first, second);
        store(to + n, two[0]);
        store(to + n + kLanes, two[1]);
      }
    }
  }
}

}  // namespace

void add_to_sums(const PanelProduct& product, Range rows, const float* sums) {
  for (Index m = rows.begin; m < rows.end; ++m) {
    for (Index n = 0; n < kPackedColumns; n += kLanes, sums += kLanes) {
      float* to = product.c + m * product.c_pitch + n;
      store(to, product.accumulate ? add_sums(product.format, load(to), load(sums)) : load(sums));
    }
  }
}

void stream_panel(const PanelProduct& product) {
  with_panel_reader(product.format, product.b_dtype,
                    [&]<typename Reader>() { stream_with<Reader>(product); });
}

const std::byte* words_of_panel(const PanelProduct& product, float* room) {
  const std::byte* words = product.b;
  with_panel_reader(product.format, product.b_dtype, [&]<typename Reader>() {
    if constexpr (!std::is_same_v<Reader, PanelOfWords<Reader::kFormat>>) {
      widen_panel<Reader>(product.b, words_for(product.format, product.depth) / Reader::kWords,
                          room);
      words = reinterpret_cast<const std::byte*>(room);
    }
  });
  return words;
}

void multiply_panel(const PanelProduct& product, const std::byte* next, float* room) {
  PanelProduct widened = product;
  widened.b = words_of_panel(product, room);
  const Index bytes = kPackedColumns * values_per_word(product.format) * size_of(product.b_dtype);
  const auto with = [&]<typename Reader>(Reader /*reader*/) {
    multiply_panel_tiles<Reader>(
        widened, {reinterpret_cast<std::uintptr_t>(next), stride_for<Reader>(product.rows, bytes)});
  };
  if (product.format == Format::kIntegers) return with(PanelOfWords<Format::kIntegers>());
  if (product.format == Format::kFloat) return with(PanelOfWords<Format::kFloat>());
  with(PanelOfWords<kBFloat16Format>());
}

}  // namespace latenta::cpu::LATENTA_ISA
