// Primitives for AMX. A tile is kLanes rows of one vector; tiles 0 to 3 hold two by two tiles of
// sums, 4 and 5 two of A, and 6 and 7 two of B. The instructions take only literal tile numbers.
#pragma once

#include "cpu/simd/avx512.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// Configures the tiles for this thread, and afterwards restores the configuration that it found,
/// because ggml sets its own only once for each thread. Restoring none releases the tiles.
class MatrixUnit {
 public:
  MatrixUnit() {
    _tile_storeconfig(found_.data());
    // GCC believes that these instructions touch only the first eight bytes.
    asm volatile("" : "+m"(found_));
    _tile_loadconfig(&kShapes);
  }
  ~MatrixUnit() {
    asm volatile("" : "+m"(found_));
    _tile_loadconfig(found_.data());
  }
  MatrixUnit(const MatrixUnit&) = delete;
  MatrixUnit& operator=(const MatrixUnit&) = delete;

 private:
  struct alignas(64) Shapes {
    std::array<std::uint8_t, 16> palette{1};
    std::array<std::uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
    std::array<std::uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
  };
  static const Shapes kShapes;

  std::array<std::uint8_t, sizeof(Shapes)> found_;
};

inline constexpr MatrixUnit::Shapes MatrixUnit::kShapes{};

/// GCC does not know that a tile's load reads memory.
inline void finish_stores() { asm volatile("" ::: "memory"); }

/// kDown by kAcross tiles of sums.
template <bool kIntegers, int kDown, int kAcross>
struct Tiles {
  static void clear() {
    _tile_zero(0);
    if constexpr (kAcross > 1) _tile_zero(1);
    if constexpr (kDown > 1) _tile_zero(2);
    if constexpr (kDown > 1 && kAcross > 1) _tile_zero(3);
  }

  static void load_b(const float* b, std::int64_t pitch) {
    _tile_loadd(6, b, 4 * pitch);
    if constexpr (kAcross > 1) _tile_loadd(7, b + kLanes, 4 * pitch);
  }

  static void multiply(const float* a, std::int64_t pitch) {
    _tile_loadd(4, a, 4 * pitch);
    if constexpr (kDown > 1) _tile_loadd(5, a + kLanes * pitch, 4 * pitch);
    if constexpr (kIntegers) {
      _tile_dpbssd(0, 4, 6);
      if constexpr (kAcross > 1) _tile_dpbssd(1, 4, 7);
      if constexpr (kDown > 1) _tile_dpbssd(2, 5, 6);
      if constexpr (kDown > 1 && kAcross > 1) _tile_dpbssd(3, 5, 7);
    } else {
      _tile_dpbf16ps(0, 4, 6);
      if constexpr (kAcross > 1) _tile_dpbf16ps(1, 4, 7);
      if constexpr (kDown > 1) _tile_dpbf16ps(2, 5, 6);
      if constexpr (kDown > 1 && kAcross > 1) _tile_dpbf16ps(3, 5, 7);
    }
  }

  static void store(float* c, std::int64_t pitch) {
    _tile_stored(0, c, 4 * pitch);
    if constexpr (kAcross > 1) _tile_stored(1, c + kLanes, 4 * pitch);
    if constexpr (kDown > 1) _tile_stored(2, c + kLanes * pitch, 4 * pitch);
    if constexpr (kDown > 1 && kAcross > 1) _tile_stored(3, c + kLanes * (pitch + 1), 4 * pitch);
    finish_stores();
  }
};

}  // namespace latenta::cpu::LATENTA_ISA
