// These convert single rows between a stored dtype and float. A float row must have space for whole
// vectors.
#pragma once

#include "cpu/simd/vec.hpp"

namespace latenta::cpu::LATENTA_ISA {

inline Vec load_any(DType dtype, const std::byte* source, Index count) {
  Vec values{};
  with_dtype(dtype, [&]<DType kType>() { values = load_values<kType>(source, count); });
  return values;
}

/// target = source, padded with zeros to a whole vector.
inline void load_row(DType dtype, const std::byte* source, Index width, float* target) {
  with_dtype(dtype, [&]<DType kType>() {
    for (Index i = 0; i < width; i += kLanes) {
      store(target + i, load_values<kType>(source + i * size_of(kType), width - i));
    }
  });
}

/// target += weight * source
inline void add_row(DType dtype, const std::byte* source, Index width, float weight,
                    float* target) {
  with_dtype(dtype, [&]<DType kType>() {
    for (Index i = 0; i < width; i += kLanes) {
      const Vec values = load_values<kType>(source + i * size_of(kType), width - i);
      store(target + i, fma(values, splat(weight), load(target + i)));
    }
  });
}

/// Rounds to the nearest values of `dtype`, in place. Nothing past the row changes.
inline void round_row(DType dtype, Index width, float* values) {
  if (dtype == DType::kFloat32) return;
  for (Index i = 0; i < width; i += kLanes) {
    const Vec exact = load(values + i);
    store_first(values + i,
                dtype == DType::kBFloat16 ? from_bits(bfloat16_bits(exact) << 16)
                                          : from_float16(to_float16(exact)),
                4 * (width - i));
  }
}

/// target = factor * source, rounded once.
inline void store_row(const float* source, Index width, float factor, DType dtype,
                      std::byte* target) {
  with_dtype(dtype, [&]<DType kType>() {
    Index i = 0;
    for (; i + kLanes + kLanes <= width; i += Index{2} * kLanes) {
      store_two<kType>(target + i * size_of(kType), load(source + i) * factor,
                       load(source + i + kLanes) * factor);
    }
    for (; i < width; i += kLanes) {
      store_values<kType>(target + i * size_of(kType), load(source + i) * factor, width - i);
    }
  });
}

}  // namespace latenta::cpu::LATENTA_ISA
