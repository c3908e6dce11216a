// These widen e4m3 and int8 codes to bfloat16, exactly and in kRunUnit, a whole vector at a time.
#pragma once

#include "cpu/simd/bytes.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// A vector holds this many codes.
inline constexpr Index kCodeRun = sizeof(Vec);

#if defined(LATENTA_BFLOAT16_DOT) && defined(LATENTA_AVX512)

/// Says whether the functions below may be used. Only Cooper Lake has bfloat16 without the byte
/// tables.
inline bool widens_codes_quickly() { return has_byte_tables(); }

using ByteTable = std::array<std::uint8_t, kCodeRun>;

template <typename Entry>
constexpr ByteTable table_of(const Entry& entry) {
  ByteTable table{};
  for (unsigned i = 0; i < table.size(); ++i) table[i] = static_cast<std::uint8_t>(entry(i));
  return table;
}

template <DType kType>
constexpr unsigned bfloat16_of_code(unsigned code) {
  if (kType == DType::kInt8) return std::bit_cast<unsigned>(static_cast<float>(code)) >> 16;
  if (kType == DType::kFloat8E4M3 && code == 0x7F) return 0x7FC0;
  if (code >= 8) return (code << 4) + ((127 - 7 - 8) << 7);
  return std::bit_cast<unsigned>(static_cast<float>(code) * 0x1p-17F) >> 16;
}

/// One byte of each of 64 magnitudes' values.
template <DType kType, unsigned kFirstCode, unsigned kShift>
inline constexpr ByteTable kCodeBytes =
    table_of([](unsigned i) { return bfloat16_of_code<kType>(kFirstCode + i) >> kShift; });

inline Vec load_table(const ByteTable& table) { return std::bit_cast<Vec>(table); }

/// The first vector gets the first 8 of each 16 codes, and the second the others. That saves a
/// shuffle in five, which the order of another operand, or of the sums, can make up for.
template <DType kType = DType::kFloat8E4M3>
[[gnu::always_inline]] inline std::array<Vec, 2> widen_codes_mingled(Vec codes) {
  using Signed = std::int8_t __attribute__((vector_size(sizeof(Vec))));
  using Unsigned = std::uint8_t __attribute__((vector_size(sizeof(Vec))));
  codes = in_register(codes);
  const auto bytes = std::bit_cast<Unsigned>(codes);
  const auto negative = std::bit_cast<Signed>(codes) < 0;
  const Vec sizes = kType == DType::kInt8 ? std::bit_cast<Vec>(negative ? -bytes : bytes) : codes;
  Vec low = look_up_bytes(sizes, load_table(kCodeBytes<kType, 0, 0>),
                          load_table(kCodeBytes<kType, 64, 0>));
  Vec high = look_up_bytes(sizes, load_table(kCodeBytes<kType, 0, 8>),
                           load_table(kCodeBytes<kType, 64, 8>));
  if constexpr (kType == DType::kInt8)  // The tables take 128 for 0
    high = std::bit_cast<Vec>(bytes == 0x80 ? Unsigned{} + 0x43 : std::bit_cast<Unsigned>(high));
  if constexpr (kType == DType::kFloat8E4M3Fnuz) {
    for (Vec* half : {&low, &high})
      *half = std::bit_cast<Vec>(bytes == 0x80 ? ~Unsigned{} : std::bit_cast<Unsigned>(*half));
  }
  return zip_bytes(low, with_signs(high, codes));
}

using Quads = std::uint64_t __attribute__((vector_size(sizeof(Vec))));

/// Puts words in the order that `widen_codes_mingled` gives.
inline std::array<Vec, 2> mingle(Vec first, Vec second) {
  const auto a = std::bit_cast<Quads>(first);
  const auto b = std::bit_cast<Quads>(second);
  return {std::bit_cast<Vec>(__builtin_shufflevector(a, b, 0, 1, 4, 5, 8, 9, 12, 13)),
          std::bit_cast<Vec>(__builtin_shufflevector(a, b, 2, 3, 6, 7, 10, 11, 14, 15))};
}

inline std::array<Vec, 2> unmingle(Vec first, Vec second) {
  const auto a = std::bit_cast<Quads>(first);
  const auto b = std::bit_cast<Quads>(second);
  return {std::bit_cast<Vec>(__builtin_shufflevector(a, b, 0, 1, 8, 9, 2, 3, 10, 11)),
          std::bit_cast<Vec>(__builtin_shufflevector(a, b, 4, 5, 12, 13, 6, 7, 14, 15))};
}

template <DType kType = DType::kFloat8E4M3>
[[gnu::always_inline]] inline std::array<Vec, 2> widen_codes(Vec codes) {
  const auto quads = std::bit_cast<Quads>(codes);
  return widen_codes_mingled<kType>(
      std::bit_cast<Vec>(__builtin_shufflevector(quads, quads, 0, 4, 1, 5, 2, 6, 3, 7)));
}

/// Widens the four codes in each lane: the first two to one pair, and the last two to another.
template <DType kType>
[[gnu::always_inline]] inline std::array<Vec, 2> widen_code_lanes(Vec codes) {
  constexpr ByteTable kPlaces =
      table_of([](unsigned i) { return i / 16 * 16 + i % 8 / 2 * 4 + i % 16 / 8 * 2 + i % 2; });
  return widen_codes_mingled<kType>(look_up_bytes(load_table(kPlaces), codes, codes));
}

/// Pairs each code of `first` with that of `second`.
template <DType kType>
[[gnu::always_inline]] inline std::array<Vec, 4> zip_codes(Vec first, Vec second) {
  constexpr ByteTable kPlaces =
      table_of([](unsigned i) { return i % 2 * 64 + i % 16 / 8 * 16 + i / 16 * 4 + i % 8 / 2; });
  const Vec places = load_table(kPlaces);
  const auto [a, b] = widen_codes_mingled<kType>(look_up_bytes(places, first, second));
  const auto [c, d] = widen_codes_mingled<kType>(
      look_up_bytes(from_bits(bits_of(places) + 0x20202020), first, second));
  return {a, b, c, d};
}

#else

inline bool widens_codes_quickly() { return true; }

#ifdef LATENTA_BFLOAT16_DOT
template <DType kType = DType::kFloat8E4M3>
std::array<Vec, 2> widen_codes(Vec codes) {
  const auto pairs = [&](Index first) {
    const auto [low, high] = widen_run<kType>(reinterpret_cast<const std::byte*>(&codes) + first);
    return pack_bfloat16(low, high);
  };
  return {pairs(0), pairs(kByteRun)};
}

inline std::array<Vec, 2> widen_codes_mingled(Vec codes) { return widen_codes(codes); }
inline std::array<Vec, 2> mingle(Vec first, Vec second) { return {first, second}; }
inline std::array<Vec, 2> unmingle(Vec first, Vec second) { return {first, second}; }

template <DType kType>
std::array<Vec, 2> widen_code_lanes(Vec codes) {
  const auto [a, b] = widen_codes<kType>(codes);
  return {__builtin_shufflevector(a, b, 0, 2, 4, 6), __builtin_shufflevector(a, b, 1, 3, 5, 7)};
}

template <DType kType>
std::array<Vec, 4> zip_codes(Vec first, Vec second) {
  const auto [a, b] = widen_codes<kType>(first);
  const auto [c, d] = widen_codes<kType>(second);
  return {zip_bfloat16<0>(a, c), zip_bfloat16<1>(a, c), zip_bfloat16<0>(b, d),
          zip_bfloat16<1>(b, d)};
}
#endif

#endif

}  // namespace latenta::cpu::LATENTA_ISA
