// The shapes in which kernels are built, and the choice among them. Plain C++, with no CUDA in it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "core/index.hpp"

namespace latenta::cuda {

inline constexpr int kWarp = 32;

/// Bytes in one asynchronous copy, and in one row of an 8 x 8 matrix of 16-bit values.
inline constexpr int kChunk = 16;
inline constexpr int kChunkValues = 8;

/// So many codes are widened together.
inline constexpr int kCodeRun = 2 * kChunkValues;

/// The general kernels stay below this, so that every device can run them.
inline constexpr int kSharedWithoutAsking = 48 << 10;

struct DeviceLimits {
  int multiprocessors;
  int shared_per_block;
  int shared_per_multiprocessor;
  int major = 8;  ///< Of the compute capability
};

/// Every attention kernel keeps its task in the first bytes of shared memory.
inline constexpr int kTaskBytes = 128;

/// Channels of a quantised key that must share a scale, for tensor cores to take it.
inline constexpr int kScaleBlock = 128;

inline constexpr int kHopperSharedBytes = 227 << 10;

/// How keys are stored. Each way has a loader, and kernels, of its own.
enum class Stored : std::uint8_t {
  kValues,  ///< In the queries' dtype
  kScaled,  ///< But for the rope, in 8 bits. Each kScaleBlock has a scale, which the products take.
  kParts,   ///< In parts whose codes, times their scales, are values of the queries' dtype
};

/// A block of the tensor-core attention kernel. Each warp has 16 rows; the column warps of those
/// rows share out the depth of the scores and the width of the values.
struct AttentionTile {
  bool latent;  ///< Keys are paged, and their first `width` channels are the values
  int depth;
  int width;
  int row_warps;
  int column_warps;
  int keys;
  int resident;    ///< Blocks whose registers fit one multiprocessor
  int parked = 0;  ///< Of a warp's 16 x 16 fragments of queries, those that do not fit in registers
  Stored stored = Stored::kValues;
  bool hopper = false;  ///< It is a kernel of `wgmma`, whose shared memory has a fixed layout.
  bool tma = false;     ///< Its keys come by TMA.

  [[nodiscard]] constexpr int rows() const { return 16 * row_warps; }
  [[nodiscard]] constexpr int threads() const { return kWarp * row_warps * column_warps; }
  [[nodiscard]] constexpr int stage_bytes() const {
    const int channels = latent ? depth : depth + width;
    return keys * (2 * channels + (stored == Stored::kScaled ? channels / kScaleBlock * 4 : 0));
  }
  [[nodiscard]] constexpr int exchange_bytes() const {
    return column_warps == 1 ? 0 : 4 * rows() * column_warps * keys;
  }
  [[nodiscard]] constexpr int parked_bytes() const { return parked * threads() * kChunk; }
  [[nodiscard]] constexpr int shared_bytes(int stages) const {
    if (hopper) return kHopperSharedBytes;
    return kTaskBytes + exchange_bytes() + parked_bytes() + stages * stage_bytes();
  }
};

/// Narrow before wide, and of one width few rows before many.
inline constexpr std::array kAttentionTiles{
    AttentionTile{true, 320, 256, 2, 4, 32, 1},
    AttentionTile{true, 576, 512, 1, 4, 32, 2},
    AttentionTile{true, 576, 512, 2, 4, 32, 1},
    AttentionTile{true, 576, 512, 4, 2, 32, 1, 6},
    AttentionTile{false, 64, 64, 1, 4, 32, 4},
    AttentionTile{false, 64, 64, 8, 1, 64, 1},
    AttentionTile{false, 128, 128, 1, 4, 32, 4},
    AttentionTile{false, 128, 128, 8, 1, 64, 1},
    AttentionTile{false, 192, 128, 1, 4, 32, 3},
    AttentionTile{false, 192, 128, 8, 1, 64, 1, 4},
    AttentionTile{false, 256, 256, 1, 4, 32, 2},
    AttentionTile{false, 256, 256, 4, 2, 32, 1},
    AttentionTile{true, 576, 512, 1, 4, 32, 2, 0, Stored::kScaled},
    AttentionTile{true, 576, 512, 2, 4, 32, 1, 0, Stored::kScaled},
    AttentionTile{true, 576, 512, 4, 2, 32, 1, 18, Stored::kScaled},
    AttentionTile{false, 128, 128, 1, 4, 32, 3, 0, Stored::kScaled},
    AttentionTile{false, 128, 128, 4, 2, 32, 1, 0, Stored::kScaled},
    AttentionTile{false, 256, 256, 1, 4, 32, 2, 0, Stored::kScaled},
    AttentionTile{true, 576, 512, 1, 4, 32, 2, 0, Stored::kParts},
    AttentionTile{true, 576, 512, 2, 4, 32, 1, 0, Stored::kParts},
    AttentionTile{true, 576, 512, 4, 2, 32, 1, 10, Stored::kParts},
    AttentionTile{true, 576, 512, 4, 2, 32, 1, 0, Stored::kValues, true},
    AttentionTile{true, 576, 512, 4, 2, 32, 1, 0, Stored::kScaled, true},
    AttentionTile{true, 576, 512, 4, 2, 32, 1, 0, Stored::kParts, true},
    AttentionTile{true, 576, 512, 4, 2, 32, 1, 0, Stored::kValues, true, true},
};

/// The general attention kernel's tile.
inline constexpr int kGeneralRows = 16;
inline constexpr int kGeneralKeys = 128;
inline constexpr int kGeneralResident = 2;

/// The keys in a split of a sample: enough tiles to go round all stages.
constexpr int sample_split(int tile_keys) { return tile_keys < 64 ? 4 * tile_keys : 256; }

struct AttentionNeeds {
  bool latent;
  std::array<Index, 2> key_widths;
  Index value_width;
  Index rows;  ///< That share their keys, in a typical sequence
  Stored stored = Stored::kValues;
  bool hopper = false;
  bool tma = false;
};

struct AttentionChoice {
  int tile;  ///< In kAttentionTiles
  int stages;
  int resident;  ///< Blocks that run at once on a multiprocessor
};

/// None if no tile is wide enough, or none fits the device: the general kernel then runs.
std::optional<AttentionChoice> choose_attention(const AttentionNeeds& needs,
                                                const DeviceLimits& limits);

/// Values along k that a product with scales sums, and then scales.
inline constexpr int kScaleStretch = 64;

/// A block of the tensor-core product, and how its warps share it out.
struct GemmTile {
  int rows;
  int columns;
  int depth;
  int row_warps;
  int column_warps;
  int depth_warps;
  int stages;

  [[nodiscard]] constexpr int threads() const {
    return kWarp * row_warps * column_warps * depth_warps;
  }
  /// A scaled product also keeps a float for each stretch of each row and column.
  [[nodiscard]] constexpr int stage_bytes(bool scaled) const {
    return 2 * depth * (rows + columns) +
           (scaled ? static_cast<int>(
                         round_up(Index{4} * depth / kScaleStretch * (rows + columns), 128))
                   : 0);
  }
  [[nodiscard]] constexpr int shared_bytes(bool scaled = false) const {
    return stages * stage_bytes(scaled);
  }
  /// Whether there are registers to sum each stage from zero. Tensor cores round towards zero,
  /// which otherwise adds up with the depth.
  [[nodiscard]] constexpr bool sums_afresh() const { return rows * columns <= 16 * threads(); }
  /// A row of a tile must fill the 128 bytes over which it is swizzled.
  [[nodiscard]] constexpr bool takes(bool dense_along_k) const {
    return dense_along_k || columns >= 64;
  }
};

/// Large before small. The last has many blocks even for one token, to draw all of the bandwidth.
inline constexpr std::array kGemmTiles{
    GemmTile{128, 128, 64, 2, 4, 1, 3},
    GemmTile{32, 64, 64, 1, 4, 1, 4},
    GemmTile{16, 16, 256, 1, 1, 4, 4},
};

/// With fewer tokens, a 16-bit product is bound by reading its weights, and launches are shared.
inline constexpr Index kCublasTokens = 64;

struct GemmNeeds {
  Index tokens;
  Index heads;
  Index columns;
  bool dense_along_k;
  bool deep = false;  ///< So deep that only a tile that sums afresh is accurate enough
  bool scaled = false;
};

/// An index in kGemmTiles; none if no tile fits the device.
std::optional<int> choose_gemm(const GemmNeeds& needs, const DeviceLimits& limits);

}  // namespace latenta::cuda
