// A cache of parts, as the loader of a tensor-core tile reads it.
#pragma once

#include <optional>

#include "format/row_format.hpp"

namespace latenta::cuda {

/// Its sizes count runs of 16 channels. Without `codes.data`, it stands for channels of zeros.
struct TilePart {
  Place codes;
  Place scales;
  DType storage;
  DType scale;
  int first_run;  ///< In the tile
  int runs;
  int group_shift;       ///< 2^group_shift runs share a scale. It is negative without scales.
  int interleave_shift;  ///< log2(Part::scale_interleave)
  int interleave_step;   ///< Bytes between the scales of two neighbouring groups, if interleaved
};

/// Together they fill each channel of a tile's row.
struct TileParts {
  TilePart parts[RowPart::kMostInRow + 2];
  int count;
};

/// Lays the latent out in the first `width` of `depth` channels, and the rope in the others.
/// Returns nothing unless each code times its scale is a value of `dtype`, and all copies are
/// aligned.
std::optional<TileParts> tile_parts(const RowFormat& format, DType dtype, int width, int depth);

}  // namespace latenta::cuda
