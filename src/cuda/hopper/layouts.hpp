// How `wgmma` finds 16-bit matrices in shared memory. It is plain C++, so that a test can compare
// it with CuTe's.
#pragma once

#include <cstdint>

namespace latenta::cuda {

/// An atom is 8 rows of 128 bytes, and starts at a multiple of its size. Chunk c of its row r lies
/// in the place of chunk c ^ r.
inline constexpr int kAtomBytes = 1024;

/// A tile has `pitch` bytes for each row. It stores all atoms of eight rows, and then the next's.
constexpr int offset_in_atoms(int pitch, int row, int chunk) {
  return (row & ~7) * pitch + (chunk >> 3) * kAtomBytes + (row & 7) * 128 +
         ((chunk ^ row) & 7) * 16;
}

/// A matrix descriptor, whose fields count 16 bytes.
class Descriptor {
 public:
  /// Describes a tile at a shared address, whose channels are summed: queries, or keys.
  static constexpr Descriptor along_rows(std::uint32_t address, int pitch) {
    return {address, 16, pitch};
  }

  /// Describes a tile whose rows are summed: values.
  static constexpr Descriptor down_columns(std::uint32_t address, int pitch) {
    return {address, kAtomBytes, pitch};
  }

  /// Returns the operand for the matrix that starts at a row and a channel of that tile. They are
  /// multiples of 8 and of 16; `down_columns` needs a channel that starts an atom.
  [[nodiscard]] constexpr std::uint64_t at(int row, int channel) const {
    constexpr std::uint64_t kSwizzleOf128 = std::uint64_t{1} << 62;
    const std::uint32_t low = low_ + offset_in_atoms(pitch_, row, channel / 8) / 16;
    return kSwizzleOf128 | static_cast<std::uint64_t>(8 * pitch_ / 16) << 32 | low;
  }

 private:
  constexpr Descriptor(std::uint32_t address, int leading, int pitch)
      : low_((address & 0x3FFFF) / 16 | leading / 16 << 16), pitch_(pitch) {}

  std::uint32_t low_;
  int pitch_;
};

}  // namespace latenta::cuda
