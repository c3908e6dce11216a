#include "cpu/matmul/panels.hpp"

#include <algorithm>
#include <bit>

#include "cpu/load/prefetch.hpp"
#include "cpu/matmul/panel_readers.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// A stream that one tile reads is prefetched this far ahead. That is 1.5 times what a core draws
/// from memory during its latency.
constexpr Index kStreamLead = 6144;

/// This lead is for a loop with only one load and one product for each cache line. Such a loop runs
/// far enough ahead for the hardware's prefetcher, and the longer lead would cost Zen 4 up to a
/// quarter.
constexpr Index kShortStreamLead = 3072;

/// Returns the width of a register tile that is `rows` tall.
template <typename Reader>
constexpr int vectors_for(int rows) {
  return std::min<int>(
      {static_cast<int>(std::bit_floor(static_cast<unsigned>(Reader::kSums / rows))),
       Reader::kColumns / kLanes, 8});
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

/// Returns the prefetches for each line of the panel. There is one for each cache line that the
/// tile reads there, so that they keep up with it. A tile of six rows is slow enough to need only
/// half.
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
  constexpr int kRequests = requests_for<Reader>(kRows);
  TileSums<kRows, kVectors> sums{};
  b += lines.begin * Reader::kColumns * Reader::kBytes;
  for (Index line = lines.begin; line < lines.end; ++line, b += Reader::kColumns * Reader::kBytes) {
#pragma GCC unroll 4
    for (int i = 0; i < kRequests; ++i) ahead.step();
#pragma GCC unroll 4
    for (int word = 0; word < Reader::kWords; ++word) {
      const auto weights = Reader::template read<kVectors>(b, word);
#pragma GCC unroll 8
      for (Index m = 0; m < kRows; ++m)
        multiply_add_row<Reader::kFormat>(a[m] + 4 * (line * Reader::kWords + word), weights,
                                          sums[m]);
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

/// Returns the height of the next tile. Two tiles of four rows keep the ports busier than tiles of
/// six and two.
template <typename Reader>
constexpr int height_for(Index left) {
  if (left <= 4) return left == 3 ? 4 : static_cast<int>(left);
  if (Reader::kSums == 16) return 8;
  return left == 7 || left == 8 ? 4 : 6;
}

/// Returns the bytes between prefetches, so that the tiles ask for `bytes` in each line that they
/// multiply.
template <typename Reader>
Index stride_for(Index rows, Index bytes) {
  Index requests = 0;
  for (Index left = rows; left > 0; left -= height_for<Reader>(left)) {
    const int height = height_for<Reader>(left);
    requests +=
        Reader::kColumns / kLanes / vectors_for<Reader>(height) * requests_for<Reader>(height);
  }
  return std::min(ceil_div(bytes, requests), kCacheLine);
}

template <typename Reader>
void multiply_panel_tiles(const PanelProduct& product, ReadAhead& ahead, Prefetcher& results) {
  const Pace pace =
      results.pace_for(6 * words_for(Reader::kFormat, product.depth) * Reader::kColumns / kLanes);
  const auto across = [&]<int kRows>(Index row, std::integral_constant<int, kRows> /*rows*/) {
    for (Index column = 0; column < Reader::kColumns;
         column += Index{vectors_for<Reader>(kRows)} * kLanes)
      multiply_panel_tile<Reader, kRows>(product, row, column, ahead);
  };
  for (Index row = 0; row < product.rows; row += height_for<Reader>(product.rows - row)) {
    results.step(pace);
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
      case 6:
        if constexpr (Reader::kSums != 16) across(row, std::integral_constant<int, 6>());
        break;
      default:
        if constexpr (Reader::kSums == 16) across(row, std::integral_constant<int, 8>());
    }
  }
}

template <typename Reader>
void stream_with(const PanelProduct& product) {
  // Where several tiles take turns at the piece, they prefetch the one that follows it.
  const int height = height_for<Reader>(product.rows);
  const bool alone =
      product.rows <= height && Index{vectors_for<Reader>(height)} * kLanes == kPackedColumns;
  const bool only_loads = product.rows == 1 && Index{sizeof(Vec)} == kCacheLine &&
                          std::is_same_v<Reader, PanelOfWords<Reader::kFormat>>;
  const Index piece = product.depth * kPackedColumns * size_of(product.b_dtype);
  const Index lead = only_loads ? kShortStreamLead : alone ? kStreamLead : piece;
  ReadAhead ahead{reinterpret_cast<std::uintptr_t>(product.b) + lead,
                  stride_for<Reader>(product.rows, kPackedColumns * Reader::kBytes)};
  Prefetcher nothing;
  multiply_panel_tiles<Reader>(product, ahead, nothing);
}

/// Lays out kWidth columns from `first` on.
template <typename Reader, Index kWidth>
void widen_columns(const PanelProduct& product, Index first, float* to) {
  const std::byte* b = product.b + first * Reader::kBytes;
  const Index lines = words_for(Reader::kFormat, product.depth) / Reader::kWords;
  for (Index line = 0; line < lines; ++line, b += kPackedColumns * Reader::kBytes) {
#pragma GCC unroll 4
    for (int word = 0; word < Reader::kWords; ++word, to += kWidth) {
#pragma GCC unroll 4
      for (Index n = 0; n < kWidth; n += Index{2} * kLanes) {
        const auto [low, high] = Reader::template read<2>(b + n * Reader::kBytes, word);
        const auto two = Reader::in_order(low, high);
        store(to + n, two[0]);
        store(to + n + kLanes, two[1]);
      }
    }
  }
}

template <Index kWidth>
const std::byte* words_of_columns(const PanelProduct& product, Index first, float* buffer) {
  const std::byte* words = product.b;
  with_panel_reader(product.format, product.b_dtype, [&]<typename Reader>() {
    if constexpr (kWidth < kPackedColumns ||
                  !std::is_same_v<Reader, PanelOfWords<Reader::kFormat>>) {
      widen_columns<Reader, kWidth>(product, first, buffer);
      words = reinterpret_cast<const std::byte*>(buffer);
    }
  });
  return words;
}

template <Format kFormat>
void multiply_strips_of(const PanelProduct& product, const std::byte* next, float* buffer,
                        Prefetcher& results) {
  constexpr Index kWidth = StripOfWords<kFormat>::kColumns;
  using Strip =
      std::conditional_t<kWidth == kPackedColumns, PanelOfWords<kFormat>, StripOfWords<kFormat>>;
  ReadAhead ahead{reinterpret_cast<std::uintptr_t>(next),
                  stride_for<Strip>(product.rows,
                                    kWidth * values_per_word(kFormat) * size_of(product.b_dtype))};
  PanelProduct strip = product;
  for (Index first = 0; first < kPackedColumns; first += kWidth, strip.c += kWidth) {
    strip.b = words_of_columns<kWidth>(product, first, buffer);
    multiply_panel_tiles<Strip>(strip, ahead, results);
  }
}

}  // namespace

void stream_panel(const PanelProduct& product) {
  with_panel_reader(product.format, product.b_dtype,
                    [&]<typename Reader>() { stream_with<Reader>(product); });
}

void multiply_panel(const PanelProduct& product, const std::byte* next, float* buffer,
                    Prefetcher& results) {
  if (product.format == Format::kIntegers)
    return multiply_strips_of<Format::kIntegers>(product, next, buffer, results);
  if (product.format == Format::kFloat)
    return multiply_strips_of<Format::kFloat>(product, next, buffer, results);
  multiply_strips_of<kBFloat16Format>(product, next, buffer, results);
}

#ifdef LATENTA_AMX
const std::byte* words_of_panel(const PanelProduct& product, float* buffer) {
  return words_of_columns<kPackedColumns>(product, 0, buffer);
}
#endif

}  // namespace latenta::cpu::LATENTA_ISA
