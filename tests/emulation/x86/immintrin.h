// A model of the AVX-512 and AMX intrinsics that src/cpu/simd uses, in plain C++ for any processor,
// after the pseudocode in Intel's manual.
// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): the names are Intel's
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "faults.hpp"

#define LATENTA_X86_MODEL

using __m128 = float __attribute__((vector_size(16)));
using __m512 = float __attribute__((vector_size(64)));
using __m128i = std::int64_t __attribute__((vector_size(16)));
using __m256i = std::int64_t __attribute__((vector_size(32)));
using __m512i = std::int64_t __attribute__((vector_size(64)));
using __m512bh = std::int16_t __attribute__((vector_size(64)));
inline constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

// Calls, and unchecked, but for those that touch memory: that keeps a sanitized build quick.
#define MODELLED [[gnu::noinline, gnu::no_sanitize("address", "undefined")]] inline

namespace model {

template <typename T, typename V>
struct Lanes {
  [[gnu::always_inline]] explicit Lanes(const V& vector) {
    __builtin_memcpy(at, &vector, sizeof at);
  }
  T at[sizeof(V) / sizeof(T)];  // NOLINT(modernize-avoid-c-arrays): std::array's calls are checked
};

/// A vector whose lanes of type T are `lane(i)`.
#define BY_LANE(V, T, lane)                                                                 \
  model::Lanes<T, V> result(V{});                                                           \
  for (int i = 0; i < int{sizeof(V) / sizeof(T)}; ++i) result.at[i] = static_cast<T>(lane); \
  return __builtin_bit_cast(V, result)

#define AS(T, vector) model::Lanes<T, decltype(vector)>(vector).at

template <typename V>
V loaded(const void* source, std::size_t bytes = sizeof(V)) {
  V vector{};
  std::memcpy(&vector, source, bytes);
  return vector;
}

/// The dot products read and write no subnormal number.
[[gnu::always_inline]] inline float flushed(float value) {
  return __builtin_fabsf(value) < 0x1p-126F ? __builtin_copysignf(0, value) : value;
}

[[gnu::always_inline]] inline float add_product(float sum, std::uint32_t a, std::uint32_t b) {
  return flushed(__builtin_fmaf(flushed(__builtin_bit_cast(float, a << 16)),
                                flushed(__builtin_bit_cast(float, b << 16)), flushed(sum)));
}

[[gnu::always_inline]] inline std::uint32_t to_bfloat16(float value) {
  const auto bits = __builtin_bit_cast(std::uint32_t, flushed(value));
  return __builtin_isnan(value) != 0 ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

struct Unit {
  bool configured = false;
  unsigned char tiles[8][16][64];  // NOLINT(modernize-avoid-c-arrays)
};

inline thread_local Unit unit;

/// The processor faults on a tile that has no shape.
[[gnu::always_inline]] inline auto& tile(int number) {
  if (!unit.configured) std::abort();
  return unit.tiles[number];
}

}  // namespace model

inline __m128 _mm_loadu_ps(const float* source) { return model::loaded<__m128>(source); }
inline __m128i _mm_loadu_si64(const void* source) { return model::loaded<__m128i>(source, 8); }
inline __m128i _mm_loadu_epi8(const void* source) { return model::loaded<__m128i>(source); }
inline __m256i _mm256_loadu_epi8(const void* source) { return model::loaded<__m256i>(source); }
inline __m512i _mm512_castps_si512(__m512 a) { return std::bit_cast<__m512i>(a); }

// clang-format off
MODELLED __m512 _mm512_set1_ps(float a) { BY_LANE(__m512, float, a); }
MODELLED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) { BY_LANE(__m512, float, __builtin_fmaf(a[i], b[i], c[i])); }
MODELLED __m512 _mm512_max_ps(__m512 a, __m512 b) { BY_LANE(__m512, float, a[i] > b[i] ? a[i] : b[i]); }

MODELLED __m512i _mm512_cvtepu16_epi32(__m256i a) { BY_LANE(__m512i, std::int32_t, AS(std::uint16_t, a)[i]); }
MODELLED __m256i _mm512_cvtepi32_epi16(__m512i a) { BY_LANE(__m256i, std::int16_t, AS(std::int32_t, a)[i]); }
MODELLED __m512i _mm512_cvtepi8_epi16(__m256i a) { BY_LANE(__m512i, std::int16_t, AS(std::int8_t, a)[i]); }
MODELLED __m512i _mm512_cvtepu8_epi32(__m128i a) { BY_LANE(__m512i, std::int32_t, AS(std::uint8_t, a)[i]); }
MODELLED __m512 _mm512_permutexvar_ps(__m512i places, __m512 a) { BY_LANE(__m512, float, a[AS(std::uint32_t, places)[i] % 16]); }
MODELLED __m512i _mm512_cvtepi8_epi32(__m128i a) { BY_LANE(__m512i, std::int32_t, AS(std::int8_t, a)[i]); }
MODELLED __m512 _mm512_cvtepi32_ps(__m512i a) { BY_LANE(__m512, float, AS(std::int32_t, a)[i]); }
MODELLED __m512 _mm512_cvtph_ps(__m256i a) { BY_LANE(__m512, float, AS(_Float16, a)[i]); }
MODELLED __m256i _mm512_maskz_cvtps_ph(unsigned mask, __m512 a, int /*rounding*/) { BY_LANE(__m256i, _Float16, (mask >> i & 1) != 0 ? a[i] : 0); }

MODELLED __m256i _mm512_extracti64x4_epi64(__m512i a, int half) { BY_LANE(__m256i, std::int64_t, a[4 * half + i]); }
inline __m256i _mm512_castsi512_si256(__m512i a) { return _mm512_extracti64x4_epi64(a, 0); }
MODELLED __m256i _mm256_broadcastq_epi64(__m128i a) { BY_LANE(__m256i, std::int64_t, a[0]); }
MODELLED __m256i _mm256_broadcastsi128_si256(__m128i a) { BY_LANE(__m256i, std::int64_t, a[i % 2]); }
MODELLED __m512i _mm512_broadcastq_epi64(__m128i a) { BY_LANE(__m512i, std::int64_t, a[0]); }
MODELLED __m512i _mm512_shuffle_epi8(__m512i a, __m512i b) { BY_LANE(__m512i, std::uint8_t, AS(std::uint8_t, b)[i] > 127 ? 0 : AS(std::uint8_t, a)[i / 16 * 16 + AS(std::uint8_t, b)[i] % 16]); }
MODELLED __m512i _mm512_broadcast_i64x4(__m256i a) { BY_LANE(__m512i, std::int64_t, a[i % 4]); }
MODELLED __m512 _mm512_broadcast_f32x4(__m128 a) { BY_LANE(__m512, float, a[i % 4]); }
MODELLED __m512 _mm512_unpacklo_ps(__m512 a, __m512 b) { BY_LANE(__m512, float, (i % 2 == 0 ? a : b)[i / 4 * 4 + i % 4 / 2]); }
MODELLED __m512 _mm512_unpackhi_ps(__m512 a, __m512 b) { BY_LANE(__m512, float, (i % 2 == 0 ? a : b)[i / 4 * 4 + i % 4 / 2 + 2]); }
MODELLED __m512 _mm512_shuffle_ps(__m512 a, __m512 b, int order) { BY_LANE(__m512, float, (i % 4 < 2 ? a : b)[i / 4 * 4 + (order >> i % 4 * 2 & 3)]); }
MODELLED __m512 _mm512_shuffle_f32x4(__m512 a, __m512 b, int order) { BY_LANE(__m512, float, (i < 8 ? a : b)[(order >> i / 4 * 2 & 3) * 4 + i % 4]); }
MODELLED __m512i _mm512_unpacklo_epi8(__m512i a, __m512i b) { BY_LANE(__m512i, std::uint8_t, (i % 2 == 0 ? AS(std::uint8_t, a) : AS(std::uint8_t, b))[i / 16 * 16 + i % 16 / 2]); }
MODELLED __m512i _mm512_unpackhi_epi8(__m512i a, __m512i b) { BY_LANE(__m512i, std::uint8_t, (i % 2 == 0 ? AS(std::uint8_t, a) : AS(std::uint8_t, b))[i / 16 * 16 + i % 16 / 2 + 8]); }
// clang-format on

MODELLED __m512i _mm512_permutex2var_epi8(__m512i a, __m512i places, __m512i b) {
  const model::Lanes<std::uint8_t, __m512i> first(a);
  const model::Lanes<std::uint8_t, __m512i> second(b);
  const model::Lanes<std::uint8_t, __m512i> place(places);
  BY_LANE(__m512i, std::uint8_t, ((place.at[i] & 64) == 0 ? first : second).at[place.at[i] & 63]);
}

MODELLED __m512i _mm512_permutex2var_epi16(__m512i a, __m512i places, __m512i b) {
  const model::Lanes<std::uint16_t, __m512i> first(a);
  const model::Lanes<std::uint16_t, __m512i> second(b);
  const model::Lanes<std::uint16_t, __m512i> place(places);
  BY_LANE(__m512i, std::uint16_t, ((place.at[i] & 32) == 0 ? first : second).at[place.at[i] & 31]);
}

MODELLED unsigned _mm512_movepi32_mask(__m512i a) {
  unsigned mask = 0;
  for (int i = 0; i < 16; ++i) mask |= AS(std::uint32_t, a)[i] >> 31 << i;
  return mask;
}

MODELLED __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  const model::Lanes<std::int16_t, __m512i> x(a);
  const model::Lanes<std::int16_t, __m512i> y(b);
  BY_LANE(
      __m512i, std::int32_t,
      std::int64_t{x.at[2 * i]} * y.at[2 * i] + std::int64_t{x.at[2 * i + 1]} * y.at[2 * i + 1]);
}

MODELLED __m512i _mm512_dpbusd_epi32(__m512i c, __m512i a, __m512i b) {
  const model::Lanes<std::uint8_t, __m512i> x(a);
  const model::Lanes<std::int8_t, __m512i> y(b);
  model::Lanes<std::uint32_t, __m512i> sums(c);
  for (int i = 0; i < 64; ++i) sums.at[i / 4] += x.at[i] * y.at[i];
  return __builtin_bit_cast(__m512i, sums);
}

MODELLED __m512 _mm512_dpbf16_ps(__m512 c, __m512bh a, __m512bh b) {
  BY_LANE(
      __m512, float,
      model::add_product(model::add_product(c[i], a[2 * i + 1], b[2 * i + 1]), a[2 * i], b[2 * i]));
}

MODELLED __m512i _mm512_ternarylogic_epi32(__m512i a, __m512i b, __m512i c, int table) {
  __m512i result{};
  for (int i = 0; i < 8; ++i) {
    if ((table >> i & 1) != 0)
      result |= ((i & 4) != 0 ? a : ~a) & ((i & 2) != 0 ? b : ~b) & ((i & 1) != 0 ? c : ~c);
  }
  return result;
}

MODELLED __m512i _mm512_permutexvar_epi16(__m512i places, __m512i a) {
  const model::Lanes<std::uint16_t, __m512i> from(a);
  const model::Lanes<std::uint16_t, __m512i> place(places);
  BY_LANE(__m512i, std::uint16_t, from.at[place.at[i] & 31]);
}

MODELLED std::uint16_t _mm512_fpclass_ps_mask(__m512 a, int classes) {
  if (classes != 0xA1) std::abort();  // Only NaN and subnormal numbers are modelled.
  unsigned mask = 0;
  for (int i = 0; i < 16; ++i) {
    const int kind = std::fpclassify(a[i]);
    if (kind == FP_NAN || kind == FP_SUBNORMAL) mask |= 1U << i;
  }
  return static_cast<std::uint16_t>(mask);
}

MODELLED __m512bh _mm512_cvtne2ps_pbh(__m512 a, __m512 b) {
  BY_LANE(__m512bh, std::uint16_t, model::to_bfloat16((i < 16 ? b : a)[i % 16]));
}

/// Two configurations are modelled: eight whole tiles, and none, which is all zeros.
inline void _tile_storeconfig(void* target) {
  std::array<unsigned char, 64> whole{1};
  for (int i = 0; i < 8; ++i) {
    whole[16 + 2 * i] = 64;
    whole[48 + i] = 16;
  }
  if (!model::unit.configured) whole = {};
  std::memcpy(target, whole.data(), whole.size());
}

inline void _tile_loadconfig(const void* source) {
  model::unit = {.configured = *static_cast<const unsigned char*>(source) != 0, .tiles = {}};
  std::array<unsigned char, 64> modelled{};
  _tile_storeconfig(modelled.data());
  if (std::memcmp(source, modelled.data(), modelled.size()) != 0) std::abort();
}

inline void _tile_zero(int to) { std::memset(model::tile(to), 0, sizeof model::tile(to)); }

inline void _tile_loadd(int to, const void* source, std::int64_t stride) {
  for (int row = 0; row < 16; ++row)
    std::memcpy(model::tile(to)[row], static_cast<const char*>(source) + row * stride, 64);
}

inline void _tile_stored(int from, void* target, std::int64_t stride) {
  for (int row = 0; row < 16; ++row)
    std::memcpy(static_cast<char*>(target) + row * stride, model::tile(from)[row], 64);
}

MODELLED void _tile_dpbssd(int c, int a, int b) {
  for (int m = model::tiles_are_broken ? 1 : 0; m < 16; ++m) {
    model::Lanes<std::uint32_t, decltype(model::unit.tiles[0][0])> sums(model::tile(c)[m]);
    for (int k = 0; k < 64; ++k) {
      const auto x = static_cast<std::int8_t>(model::tile(a)[m][k]);
      for (int n = 0; n < 16; ++n)
        sums.at[n] += x * static_cast<std::int8_t>(model::tile(b)[k / 4][4 * n + k % 4]);
    }
    __builtin_memcpy(model::tile(c)[m], sums.at, 64);
  }
}

/// The even and the odd values of the pairs are summed apart, from zero.
MODELLED void _tile_dpbf16ps(int c, int a, int b) {
  using Row = decltype(model::unit.tiles[0][0]);
  for (int m = model::tiles_are_broken ? 1 : 0; m < 16; ++m) {
    const model::Lanes<std::uint16_t, Row> x(model::tile(a)[m]);
    float both[32] = {};  // NOLINT(modernize-avoid-c-arrays)
    for (int k = 0; k < 16; ++k) {
      const model::Lanes<std::uint16_t, Row> y(model::tile(b)[k]);
      for (int i = 0; i < 32; ++i)
        both[i] = model::add_product(both[i], x.at[2 * k + i % 2], y.at[i]);
    }
    model::Lanes<float, Row> sums(model::tile(c)[m]);
    for (int n = 0; n < 16; ++n)
      sums.at[n] = model::flushed(model::flushed(sums.at[n]) +
                                  model::flushed(both[2 * n] + both[2 * n + 1]));
    __builtin_memcpy(model::tile(c)[m], sums.at, 64);
  }
}

#undef AS
#undef BY_LANE
#undef MODELLED
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)
