// The tile loader converts stored rows, wherever they are, to operands of the micro-kernel. It
// reads exactly the values that it is asked for, and pads what it writes with zeros.
#pragma once

#include "cpu/load/prefetch.hpp"
#include "cpu/matmul/format.hpp"
#include "cpu/simd/bytes.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// Returns kRunUnit of 8-bit codes.
constexpr float unit_of(DType codes) {
  if (codes == DType::kFloat8E4M3Fnuz) return kRunUnit<DType::kFloat8E4M3Fnuz>;
  return codes == DType::kInt8 ? 1 : kRunUnit<DType::kFloat8E4M3>;
}

/// Value i of row r is multiplied by the float at rows[r] + (offset + i) / group * stride.
struct RowScales {
  const std::byte* const* rows = nullptr;
  Index stride = 0;
  Index group = 1;
  Index offset = 0;
};

/// Values [first, first + width) of `count` stored rows.
struct Source {
  DType dtype;
  const std::byte* const* rows;
  Index count;
  Index first;
  Index width;
  RowScales scales{};  ///< Of 8-bit values that become floats
  Index gap = 0;       ///< Of rows in the NZ layout. Most loaders take none; see strips.hpp.
  /// The rows are ggml's blocks, with codes of `dtype`. They become floats, and only in
  /// `load_rows`, `load_panel` and `Dots`, from a multiple of kLanes on.
  bool in_blocks = false;

  [[nodiscard]] bool is_scaled() const { return scales.rows != nullptr; }

  /// Says whether all of a row's values share the scale at `first_scale()` bytes into its scales.
  [[nodiscard]] bool has_one_scale() const {
    return (scales.offset + first) % scales.group + width <= scales.group;
  }
  [[nodiscard]] Index first_scale() const {
    return (scales.offset + first) / scales.group * scales.stride;
  }

  /// Returns the factor of a row that has one scale.
  [[nodiscard]] float factor_of(Index row, Index place) const {
    return read<float>(scales.rows[row] + place) * unit_of(dtype);
  }

  [[nodiscard]] Source with_values(Index from, Index how_many) const {
    Source part = *this;
    part.first += from;
    part.width = how_many;
    return part;
  }

  [[nodiscard]] Source with_rows(Index from, Index how_many) const {
    Source part = *this;
    part.rows += from;
    part.count = how_many;
    if (is_scaled()) part.scales.rows += from;
    return part;
  }
};

/// Loads rows that are summed along their length, each padded to whole vectors: tile[row * pitch +
/// word]. If 8-bit rows become pairs of bfloat16, here and below, the caller must still multiply
/// them by `factor_of`.
void load_rows(Format format, const Source& source, float* tile, Index pitch, Prefetcher& ahead);

/// Says whether `load_rows` can read these rows directly from the NZ layout.
bool loads_rows_of_strips(Format format, const Source& source);

/// Loads rows transposed: tile[word * pitch + row]. Scaled rows may have at most kDepth values.
void load_columns(Format format, const Source& source, float* tile, Index pitch, Prefetcher& ahead);

/// Loads at most kPanel values of rows that are summed across: tile[word * kPanel + value].
void load_panel(Format format, const Source& source, float* tile, Prefetcher& ahead);

/// Returns the work of loading this many bytes, as a Prefetcher counts it.
constexpr Index work_to_load(Index bytes) { return bytes * kWorkToLoadLine / kCacheLine; }

/// Returns the work of loading this many scaled values.
constexpr Index work_to_widen(Index values) { return 3 * values / kLanes; }

}  // namespace latenta::cpu::LATENTA_ISA
