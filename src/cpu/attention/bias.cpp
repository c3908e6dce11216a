#include "cpu/attention/bias.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace latenta::cpu::LATENTA_ISA {
namespace {

// Each reader returns a row's bias for up to kLanes of the tile's keys, followed by zeros.

template <DType kType>
struct Consecutive {
  Vec operator()(const std::byte* row, Index key, Index count) const {
    return load_values<kType>(row + (first + key) * size_of(kType), count);
  }

  /// The rows are too many for the hardware to follow, so this asks for the next tile's part.
  void prefetch(const std::byte* row, Index keys) const {
    prefetch_row(row + (first + keys) * size_of(kType), keys * size_of(kType));
  }

  Index first;
};

template <DType kType>
struct Listed {
  Vec operator()(const std::byte* row, Index key, Index count) const {
    constexpr Index kSize = size_of(kType);
    std::array<std::byte, kLanes * kSize> gathered{};
    for (Index i = 0; i < std::min<Index>(count, kLanes); ++i)
      std::memcpy(&gathered[i * kSize], row + columns[key + i] * kSize, kSize);
    return load_values<kType>(gathered.data(), kLanes);
  }

  void prefetch(const std::byte* /*row*/, Index /*keys*/) const {}

  const Index* columns;
};

template <typename Body>
void with_bias_reader(const Block& block, const Body& body) {
  const BiasColumns& columns = *block.columns;
  with_dtype(block.shape.bias_dtype.value_or(DType::kFloat32), [&]<DType kType>() {
    if (columns.is_listed) return body(Listed<kType>{columns.listed.data()});
    body(Consecutive<kType>{columns.first});
  });
}

/// Writes slope * bias for up to kLanes rows to terms[key][pitch]. It keeps -inf for any slope.
template <typename Reader>
void transpose_bias(const Reader bias, std::span<const std::byte* const> rows, const float* slopes,
                    Index keys, Index pitch, float* terms) {
  for (Index key = 0; key < keys; key += kLanes) {
    std::array<Vec, kLanes> square{};
    for (Index i = 0; i < std::ssize(rows); ++i) {
      const Vec own = bias(rows[i], key, keys - key);
      square[i] = own == kMinusInfinity ? own : own * slopes[i];
    }
    transpose(square);
    // With a pitch below kLanes, each store overwrites the padding of the one before it.
    for (Index j = 0; j < kLanes; ++j) store(terms + (key + j) * pitch, square[j]);
  }
}

}  // namespace

void scan_bias(const Block& block, Band& band) {
  const Index keys = band.keys;
  Index end = 0;
  Index zeros = keys;  // Every row's bias starts with this many.
  with_bias_reader(block, [&](const auto bias) {
    const std::byte* before = nullptr;
    for (const std::byte* row : std::span(block.rows->bias).subspan(band.first_row, band.rows)) {
      if (std::exchange(before, row) == row) continue;
      bias.prefetch(row, keys);
      for (Index key = 0; key < keys && (end < keys || zeros > 0); key += kLanes) {
        const Vec own = bias(row, key, keys - key);
        const unsigned present = (1U << std::min<Index>(keys - key, kLanes)) - 1;
        const unsigned shown = lanes_where(own != kMinusInfinity) & present;
        const unsigned other = lanes_where(own != 0);
        if (shown != 0) end = std::max(end, key + static_cast<Index>(std::bit_width(shown)));
        if (other != 0) zeros = std::min(zeros, key + std::countr_zero(other));
      }
    }
  });
  band.keys = end;
  band.has_bias = zeros < end;
}

void add_bias(const Block& block, const Band& band, Index /*first_key*/, Scores& scores) {
  if (!band.has_bias) return;
  const float scale = std::exchange(scores.scale, 1);
  const Index pitch = std::min<Index>(scores.pitch, kLanes);
  const Index step = std::max<Index>(scores.pitch, kLanes);
  const Index count = scores.keys * pitch;
  std::array<float, kKeyTile * kLanes> terms;
  for (Index row = 0; row < scores.rows; row += kLanes) {
    const Index first = band.first_row + row;
    const std::span rows =
        std::span(block.rows->bias).subspan(first, std::min<Index>(kLanes, scores.rows - row));
    with_bias_reader(block, [&](const auto bias) {
      transpose_bias(bias, rows, &block.rows->slope[first], scores.keys, pitch, terms.data());
    });
    float* at = scores.values + row;
    for (Index i = 0; i < count; i += kLanes, at += step) {
      // A hidden key's score may be NaN or infinite, so it is replaced.
      const Vec term = load(&terms[i]);
      store(at, term == kMinusInfinity ? term : load(at) * scale + term);
    }
  }
}

}  // namespace latenta::cpu::LATENTA_ISA
