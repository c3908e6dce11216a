// The general reader and writer: rows of a cache in any format, a channel at a time.
#pragma once

#include "cuda/load/bytes.cuh"
#include "format/cache.hpp"

namespace latenta::cuda {

/// An e2m1 code is a float16 whose exponent has two bits.
LATENTA_DEVICE float from_float4(std::uint32_t code) {
  return widen<DType::kFloat16>(static_cast<std::uint16_t>((code & 7) << 9 | (code & 8) << 12)) *
         (1 << 14);
}

/// To nearest, ties to even, saturating. NaN becomes 0.
LATENTA_DEVICE std::uint32_t to_float4(float value) {
  if (!(value >= -kInfinity)) return 0;
  const float size = fminf(fabsf(value), kLargestFloat4);
  // Beside 2^22 times a number's power of two, a float keeps one bit of its fraction.
  const float rounder = fmaxf(from_bits(bits_of(size) & 0x7F800000), 1) * (1 << 22);
  const std::uint32_t half =
      round_pair<DType::kFloat16>(((size + rounder) - rounder) / (1 << 14), 0);
  return half >> 9 | (bits_of(value) >> 28 & 8);
}

LATENTA_DEVICE float scale_at(DType dtype, const std::byte* address) {
  if (dtype == DType::kFloat32) return *reinterpret_cast<const float*>(address);
  if (dtype == DType::kFloat16) return load_value(dtype, address, 0);
  return dtype == DType::kFloat8E8M0 ? from_e8m0(static_cast<std::uint32_t>(*address))
                                     : load_byte(dtype, address);
}

LATENTA_DEVICE void store_scale(DType dtype, std::byte* address, float scale) {
  if (dtype == DType::kFloat32) {
    *reinterpret_cast<float*>(address) = scale;
  } else {
    *address = dtype == DType::kFloat8E8M0 ? static_cast<std::byte>(bits_of(scale) >> 23)
                                           : narrow_to(dtype, scale);
  }
}

/// Reads one channel of any row.
class PartChannel {
 public:
  LATENTA_DEVICE PartChannel(const Part& part, int channel)
      : part_(part),
        code_(part.code_offset(channel)),
        scale_(part.groups == 0 ? 0 : part.scale_offset(channel / (part.width / part.groups))),
        shift_(part.storage == DType::kInt4 ? channel / 16 % 2 * 4 : channel % 2 * 4) {}

  [[nodiscard]] LATENTA_DEVICE float of(Index page, Index row) const {
    const std::byte* code = part_.codes.at(page, row) + code_;
    if (!is_code(part_.storage)) return load_value(part_.storage, code, 0);
    const float value = code_at(code);
    if (part_.groups == 0) return value;
    return value * scale_at(part_.scale, part_.scales.at(page, row) + scale_);
  }

 private:
  [[nodiscard]] LATENTA_DEVICE float code_at(const std::byte* code) const {
    if (!is_nibble(part_.storage)) return load_byte(part_.storage, code);
    const std::uint32_t nibble = static_cast<std::uint32_t>(*code) >> shift_ & 15;
    return part_.storage == DType::kInt4 ? static_cast<float>(nibble) - kNibbleOffset
                                         : from_float4(nibble);
  }

  const Part& part_;
  Index code_;
  Index scale_;
  int shift_;
};

/// A cache's parts, as a kernel's parameter.
struct RowParts {
  explicit RowParts(const Cache& cache, bool rounds_to_float16 = false)
      : count(cache.format.count),
        static_scale(cache.format.static_scale),
        through_float16(rounds_to_float16) {
    std::ranges::copy(cache.format, parts);
  }

  /// Returns channel `i` of the latent, or of the rope.
  [[nodiscard]] LATENTA_DEVICE PartChannel channel(Role role, int i) const {
    const Part* part = parts;
    for (; part->role != role || i >= part->width; ++part) {
      if (part->role == role) i -= static_cast<int>(part->width);
    }
    return {*part, i};
  }

  /// A warp stores `values`, which are a row's latent or its rope.
  LATENTA_DEVICE void write(Role role, DType dtype, const std::byte* values, Index page,
                            Index row) const {
    for (const Part* part = parts; part != parts + count; ++part) {
      if (part->role != role) continue;
      write_part(*part, [&](int i) { return load_value(dtype, values, i); }, page, row);
      values += bytes_of(dtype, part->width);
    }
  }

  Part parts[RowPart::kMostInRow];
  int count;
  bool static_scale;
  bool through_float16;  ///< Values are rounded to float16 before they become int8

 private:
  /// Each lane takes whole blocks.
  template <typename Value>
  LATENTA_DEVICE static void write_blocks(const Part& part, const Value& value, Index page,
                                          Index row) {
    constexpr int kSize = kBlock;
    for (int block = lane_id(); block < part.groups; block += kWarp) {
      const int first = block * kSize;
      const BlockCoder coder(part.storage, [&](int i) { return value(first + i); });
      store_value(part.scale, part.scales.at(page, row) + part.scale_offset(block), 0,
                  coder.scale());
      std::byte* codes = part.codes.at(page, row) + block * part.block_step;
      for (int i = 0; i < bytes_of(part.storage, kSize); ++i) {
        codes[i] = part.storage == DType::kInt8
                       ? coder.int8_of(value(first + i))
                       : coder.nibbles_of(value(first + i), value(first + kSize / 2 + i));
      }
    }
  }

  template <typename Value>
  LATENTA_DEVICE void write_part(const Part& part, const Value& value, Index page,
                                 Index row) const {
    if (part.has_blocks()) return write_blocks(part, value, page, row);
    const auto size = static_cast<int>(part.width / greater<Index>(part.groups, 1));
    const int together = part.storage == DType::kFloat4E2M1 ? 2 : 1;
    for (int first = 0; first < part.width; first += size) {
      float scale = 1;
      if (part.groups > 0) {
        std::byte* place = part.scales.at(page, row) + part.scale_offset(first / size);
        const float wanted = static_scale
                                 ? scale_at(part.scale, place)
                                 : part.scale_for(largest_magnitude(first, first + size, value));
        if (!static_scale && lane_id() == 0) store_scale(part.scale, place, wanted);
        scale = part.scale == DType::kFloat8E4M3 ? round_to_float8(wanted) : wanted;
      }
      const float divisor = scale == 0 ? kInfinity : scale;
      for (int i = first + together * lane_id(); i < first + size; i += together * kWarp) {
        std::byte* code = part.codes.at(page, row) + part.code_offset(i);
        if (part.storage == DType::kFloat4E2M1) {
          *code = static_cast<std::byte>(to_float4(value(i) / divisor) |
                                         to_float4(value(i + 1) / divisor) << 4);
        } else if (part.storage == DType::kInt8) {
          *code = to_int8(value(i) / divisor, through_float16);
        } else if (is_code(part.storage)) {
          *code = narrow_to(part.storage, value(i) / divisor);
        } else {
          store_value(part.storage, code, 0, value(i));
        }
      }
    }
  }
};

}  // namespace latenta::cuda
