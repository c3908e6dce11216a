// These widen ggml's blocks of 32 codes to floats, exactly.
#pragma once

#include "cpu/simd/bytes.hpp"
#include "format/blocks.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// Returns a float16 scale in every lane.
[[gnu::always_inline]] inline Vec block_scale(const std::byte* address) {
  return from_float16(Shorts{} + read<std::uint16_t>(address));
}

/// Returns the codes of kLanes channels of a block, from `channel` on.
template <DType kType>
[[gnu::always_inline]] inline Vec block_codes(const std::byte* codes, Index channel) {
  if constexpr (kType == DType::kInt8) {
    return from_int8(codes + channel);
  } else {
    const Bits both = from_uint8(codes + channel % (kBlock / 2));
    return from_nibbles(channel < kBlock / 2 ? both : both >> 4);
  }
}

/// Calls `body.operator()<dtype>()` for the codes of blocks.
template <typename Body>
[[gnu::always_inline]] inline void with_block_codes(DType dtype, const Body& body) {
  if (dtype == DType::kInt4) return body.template operator()<DType::kInt4>();
  body.template operator()<DType::kInt8>();
}

}  // namespace latenta::cpu::LATENTA_ISA
