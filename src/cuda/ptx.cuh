// All PTX but Hopper's, and every other way in which a thread meets another. The tests replace this
// one header to run the kernels on the host, so kernels use no intrinsic of their own.
#pragma once

#include <cstddef>
#include <cstdint>

#include "latenta/tensor.hpp"

#define LATENTA_DEVICE __device__ __forceinline__

namespace latenta::cuda {

/// The block's dynamic shared memory; there is no other. Offsets below count bytes from here.
LATENTA_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(1024) std::byte memory[];
  return memory;
}

LATENTA_DEVICE std::uint32_t shared_address(int offset) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(shared_memory())) + offset;
}

LATENTA_DEVICE void sync_block() { __syncthreads(); }

// These take all lanes of a warp.

LATENTA_DEVICE void sync_warp() { __syncwarp(); }

template <typename T>
LATENTA_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(~0U, value, lane);
}

template <typename T>
LATENTA_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(~0U, value, mask);
}

/// A bit for each lane in which `holds` is true.
LATENTA_DEVICE unsigned lanes_where(bool holds) { return __ballot_sync(~0U, holds); }

LATENTA_DEVICE int count_bits(unsigned bits) { return __popc(bits); }
LATENTA_DEVICE int count_lanes(bool holds) { return count_bits(lanes_where(holds)); }

LATENTA_DEVICE unsigned fetch_and_increment(unsigned* counter) { return atomicAdd(counter, 1U); }

/// Starts a copy of 16 aligned bytes to shared memory; of zeros, reading nothing, unless `real`.
LATENTA_DEVICE void copy_async(int offset, const std::byte* source, bool real) {
  asm volatile(
      "{ .reg .pred ignore; setp.eq.b32 ignore, %2, 0;"
      "  cp.async.cg.shared.global [%0], [%1], 16, ignore; }" ::"r"(shared_address(offset)),
      "l"(__cvta_generic_to_global(source)), "r"(real ? 1 : 0)
      : "memory");
}

/// The same, of 4 or 8 bytes.
template <int kBytes = 4>
LATENTA_DEVICE void copy_word_async(int offset, const std::byte* source, bool real) {
  asm volatile(
      "{ .reg .pred ignore; setp.eq.b32 ignore, %2, 0;"
      "  cp.async.ca.shared.global [%0], [%1], %3, ignore; }" ::"r"(shared_address(offset)),
      "l"(__cvta_generic_to_global(source)), "r"(real ? 1 : 0), "n"(kBytes)
      : "memory");
}

/// Makes this thread's copies since the last commit a group.
LATENTA_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all of this thread's groups but the last kPending.
template <int kPending>
LATENTA_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// A lane's part of four 8 x 8 matrices of 16-bit values: two values of each.
struct alignas(16) Fragment {
  std::uint32_t pairs[4];
};

/// Lane 8i + r gives the offset of row r of matrix i. Lane l gets row l / 4, columns 2 (l % 4) and
/// the next, of each matrix or of its transpose.
template <bool kTransposed>
LATENTA_DEVICE Fragment load_matrices(int offset) {
  Fragment f;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
                 : "r"(shared_address(offset))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
                 : "r"(shared_address(offset))
                 : "memory");
  }
  return f;
}

/// sums [16, 8] += a [16, 16] . b [16, 8]. With g = lane / 4 and c = 2 (lane % 4), a lane holds
///   of a:    row g and row g + 8 at columns c and c + 1, then both rows 8 columns on;
///   of b:    column g at rows c and c + 1, then 8 rows on;
///   of sums: row g at columns c and c + 1, then row g + 8.
/// For kInt8, each 16-bit value of a and b is two values, and `sums` holds the bits of int32.
template <DType kType>
LATENTA_DEVICE void mma(float (&sums)[4], const Fragment& a, std::uint32_t b0, std::uint32_t b1) {
  if constexpr (kType == DType::kInt8) {
    int c[4];
    for (int i = 0; i < 4; ++i) c[i] = __float_as_int(sums[i]);
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b0), "r"(b1));
    for (int i = 0; i < 4; ++i) sums[i] = __int_as_float(c[i]);
  } else if constexpr (kType == DType::kBFloat16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b0), "r"(b1));
  }
}

/// Two values rounded to nearest, the first in the low half.
template <DType kType>
LATENTA_DEVICE std::uint32_t round_pair(float first, float second) {
  std::uint32_t pair;
  if constexpr (kType == DType::kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <DType kType>
LATENTA_DEVICE float widen(std::uint16_t bits) {
  if constexpr (kType == DType::kBFloat16) {
    return __uint_as_float(std::uint32_t{bits} << 16);
  } else {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
}

/// a * b + c in each half of a word. It is rounded once, and keeps subnormal numbers.
template <DType kType>
LATENTA_DEVICE std::uint32_t fma_pairs(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  std::uint32_t pair;
  if constexpr (kType == DType::kBFloat16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  }
  return pair;
}

/// Each of the four low nibbles of `places` picks one of the eight bytes of `low` and `high`. A
/// nibble of 8 or more fills its byte with the picked byte's highest bit.
LATENTA_DEVICE std::uint32_t pick_bytes(std::uint32_t low, std::uint32_t high,
                                        std::uint32_t places) {
  std::uint32_t word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(places));
  return word;
}

/// 2^x to 2 ulp; 0 in place of a subnormal.
LATENTA_DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

}  // namespace latenta::cuda
