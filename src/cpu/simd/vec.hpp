// The vector layer. Everything that includes it is compiled once for each instruction set, into
// the namespace that the build names in LATENTA_ISA, so that the linker never merges two sets.
#pragma once

#ifdef LATENTA_AMX
#include "cpu/simd/amx.hpp"
#elif defined(LATENTA_AVX512)
#include "cpu/simd/avx512.hpp"
#elif defined(LATENTA_AVX2)
#include "cpu/simd/avx2.hpp"
#elif defined(LATENTA_NEON)
#include "cpu/simd/neon.hpp"
#else
#include "cpu/simd/portable.hpp"
#endif

#include <cstddef>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <numbers>
#include <type_traits>
#include <utility>

#include "core/index.hpp"

namespace latenta::cpu::LATENTA_ISA {

#ifdef LATENTA_AMX
inline constexpr bool kHasMatrixUnit = true;
#else
inline constexpr bool kHasMatrixUnit = false;
struct MatrixUnit {};
#endif

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

template <typename V = Vec>
V load(const void* source) {
  V vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <typename V>
void store(void* target, V vector) {
  std::memcpy(target, &vector, sizeof vector);
}

/// Loads the first `bytes` of a vector, followed by zeros. Nothing past them is read.
template <typename V>
V load_first(const void* source, Index bytes) {
  if (bytes >= Index{sizeof(V)}) [[likely]] {
    return load<V>(source);
  }
  V vector{};
  std::memcpy(&vector, source, static_cast<std::size_t>(bytes));
  return vector;
}

template <typename V>
void store_first(void* target, V vector, Index bytes) {
  if (bytes >= Index{sizeof(V)}) [[likely]] {
    store(target, vector);
  } else {
    const V copy = vector;  // Keeps `vector` in a register on the other branch.
    std::memcpy(target, &copy, static_cast<std::size_t>(bytes));
  }
}

inline Bits bits_of(Vec vector) { return std::bit_cast<Bits>(vector); }
inline Vec from_bits(Bits bits) { return std::bit_cast<Vec>(bits); }

inline float sum_of_lanes(Vec vector) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += vector[lane];
  return sum;
}

template <int kBy, typename V, int... kLane>
V exchanged(V values, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(values, values, (kLane ^ kBy)...);
}

/// Gives each lane what `join` makes of all the lanes that are a multiple of `pitch` away.
template <int kBy = kLanes / 2, typename V, typename Join>
V joined(V values, Index pitch, const Join& join) {
  if constexpr (kBy > 0) {
    if (kBy >= pitch) {
      const V others = exchanged<kBy>(values, std::make_integer_sequence<int, kLanes>());
      return joined<kBy / 2>(join(values, others), pitch, join);
    }
  }
  return values;
}

/// Returns the nearest bfloat16, with ties to even, as a float. A NaN may become any value.
inline Vec round_to_bfloat16(Vec values) {
  const Bits bits = bits_of(values);
  return from_bits((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
}

/// Returns the bits of each value as a bfloat16, in the low half of its lane.
inline Bits bfloat16_bits(Vec values) {
  const Bits bits = bits_of(values);
  const Bits nan = bits_of(splat(std::numeric_limits<float>::quiet_NaN()));
  return (values >= splat(kMinusInfinity) ? bits + 0x7FFF + (bits >> 16 & 1) : nan) >> 16;
}

inline Shorts to_bfloat16(Vec values) { return narrow(bfloat16_bits(values)); }

/// kLanes values as they are stored.
template <DType kType>
using Stored = std::conditional_t<kType == DType::kFloat32, Vec, Shorts>;

template <DType kType>
Vec to_floats(Stored<kType> values) {
  if constexpr (kType == DType::kFloat32) {
    return values;
  } else if constexpr (kType == DType::kBFloat16) {
    return from_bfloat16(values);
  } else {
    return from_float16(values);
  }
}

/// Loads up to kLanes stored values as floats. The lanes from `count` on are zero.
template <DType kType>
Vec load_values(const std::byte* source, Index count) {
  return to_floats<kType>(load_first<Stored<kType>>(source, count * size_of(kType)));
}

/// Rounds and stores the first `count` lanes, or all if there are fewer.
template <DType kType>
void store_values(std::byte* target, Vec values, Index count) {
  if constexpr (kType == DType::kFloat32) {
    store_first(target, values, count * 4);
  } else if constexpr (kType == DType::kBFloat16) {
    store_first(target, to_bfloat16(values), count * 2);
  } else {
    store_first(target, to_float16(values), count * 2);
  }
}

/// A vector's bits in lanes of 16. With AVX-512's masks, they round two vectors at the cost of one.
using Halves = std::uint16_t __attribute__((vector_size(sizeof(Vec))));
inline constexpr bool kRoundsInHalves = kLanes == 16;

/// Does `round_to_bfloat16`, given the upper and the lower halves of floats.
inline Halves round_halves(Halves kept, Halves cut) {
  return (cut | (kept & 1)) > 0x8000 ? kept + 1 : kept;
}

/// Does `store_values` for two whole vectors, one after the other.
template <DType kType>
[[gnu::always_inline]] inline void store_two(std::byte* target, Vec first, Vec second) {
  if constexpr (kType == DType::kBFloat16 && kRoundsInHalves) {
#if defined(LATENTA_BFLOAT16_DOT) && defined(LATENTA_AVX512)
    if (!has_nan_or_subnormal(first, second)) [[likely]]
      return store(target, pack_bfloat16(first, second));
#endif
    const auto every_other = [&]<int... kLane>(std::integer_sequence<int, kLane...>, auto from) {
      return __builtin_shufflevector(std::bit_cast<Halves>(first), std::bit_cast<Halves>(second),
                                     (2 * kLane + from)...);
    };
    const std::make_integer_sequence<int, 2 * kLanes> lanes;
    const Halves kept = every_other(lanes, std::true_type());
    const Halves cut = every_other(lanes, std::false_type());
    const Halves one = Halves{} + 1;
    const auto is_nan = ((kept & 0x7FFF) | (cut < one ? cut : one)) > 0x7F80;
    store(target, is_nan ? Halves{} + 0x7FC0 : round_halves(kept, cut));
#ifdef LATENTA_AVX2
  } else if constexpr (kType == DType::kBFloat16) {
    store(target, narrow(bfloat16_bits(first), bfloat16_bits(second)));
#endif
  } else {
    store_values<kType>(target, first, kLanes);
    store_values<kType>(target + kLanes * size_of(kType), second, kLanes);
  }
}

/// Calls `body.operator()<dtype>()` for a value dtype.
template <typename Body>
[[gnu::always_inline]] inline void with_dtype(DType dtype, const Body& body) {
  if (dtype == DType::kBFloat16) {
    body.template operator()<DType::kBFloat16>();
  } else if (dtype == DType::kFloat16) {
    body.template operator()<DType::kFloat16>();
  } else {
    body.template operator()<DType::kFloat32>();
  }
}

/// Returns e^x for x <= 0, to about 2 ulp. It is exactly 1 at 0. Below -87.7 it is 0 and not
/// subnormal, which would slow what follows. NaN stays NaN.
inline Vec exp_nonpositive(Vec x) {
  // x = n ln 2 + r. Adding 1.5 * 2^23 + 127 rounds n and leaves 2^n's exponent in the low bits;
  // the clamp makes that exponent 0, and so the result 0, where it would underflow.
  constexpr float kRounder = 12582912.0F + 127;
  x = max(splat(-88), x);
  const Vec shifted = fma(x, splat(std::numbers::log2e_v<float>), splat(kRounder));
  const Vec n = shifted - kRounder;
  // ln 2 = 355/512 - 2.12e-4, and the first product is exact even without a fused multiply-add.
  const Vec r = fma(n, splat(2.12194440e-4F), fma(n, splat(-355.0F / 512), x));
  Vec series = splat(1.0F / 720);
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = fma(series, r, splat(term));
  }
  return series * from_bits(bits_of(shifted) << 23);
}

/// Does the same to 5e-6, in two thirds of the time, for results that are rounded to 16 bits.
inline Vec quick_exp_nonpositive(Vec x) {
  constexpr float kRounder = 12582912.0F + 127;
  x = max(splat(-88), x);
  const Vec shifted = fma(x, splat(std::numbers::log2e_v<float>), splat(kRounder));
  const Vec fraction = fma(x, splat(std::numbers::log2e_v<float>), kRounder - shifted);
  Vec series = splat(0.0095828558F);  // The least relative error for 2^f, for f within 1/2 of 0
  for (const float term : {0.055906468F, 0.24024099F, 0.69312419F, 1.0F})
    series = fma(series, fraction, splat(term));
  return series * from_bits(bits_of(shifted) << 23);
}

inline Vec sigmoid(Vec x) {
  const Vec small = exp_nonpositive(x > 0 ? -x : x);
  return (x > 0 ? splat(1) : small) / (small + 1);
}

}  // namespace latenta::cpu::LATENTA_ISA
