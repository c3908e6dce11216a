// Readers of packed weights. Each column has kBytes in a line of a panel, which make kWords words.
// `read` returns one of those words for kVectors vectors of columns.
#pragma once

#include <array>
#include <utility>

#include "cpu/load/readers.hpp"
#include "cpu/simd/codes.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// This is the base of all readers.
template <typename Self, Format kAs, Index kColumnBytes, int kColumnWords>
struct PanelReader {
  static constexpr Format kFormat = kAs;
  static constexpr Index kBytes = kColumnBytes;
  static constexpr int kWords = kColumnWords;

  static constexpr Index kColumns = kPackedColumns;

  /// This many registers are left for sums.
  static constexpr int kSums = kRegisters * 3 / 4;

  template <int kVectors>
  [[gnu::always_inline]] static std::array<Vec, kVectors> read(const std::byte* line, int word) {
    std::array<Vec, kVectors> words{};
#pragma GCC unroll 8
    for (Index v = 0; v < kVectors; ++v) words[v] = Self::one(line + v * kLanes * kBytes, word);
    return words;
  }

  /// Puts two vectors from `read`, or their sums, in the order of their columns.
  static std::array<Vec, 2> in_order(Vec first, Vec second) { return {first, second}; }

 private:
  PanelReader() = default;
  friend Self;
};

template <Format kAs>
struct PanelOfWords : PanelReader<PanelOfWords<kAs>, kAs, 4, 1> {
  static Vec one(const std::byte* at, int /*word*/) { return load(at); }
};

/// Reads the columns of the tallest register tile as words. They are stored together, so that they
/// stay in L1.
template <Format kAs>
struct StripOfWords : PanelOfWords<kAs> {
  static constexpr Index kColumns = Index{kRegisters} / 8 * kLanes;
};

struct PanelOfFloat16 : PanelReader<PanelOfFloat16, Format::kFloat, 2, 1> {
  static Vec one(const std::byte* at, int /*word*/) { return from_float16(load<Shorts>(at)); }
};

struct PanelOfBFloat16 : PanelReader<PanelOfBFloat16, Format::kFloat, 4, 2> {
  static Vec one(const std::byte* at, int word) {
    return word == 0 ? first_of_pair(load(at)) : second_of_pair(load(at));
  }
};

/// Reads int8 codes on processors whose words hold two integers.
struct PanelOfInt8 : PanelReader<PanelOfInt8, Format::kIntegers, 4, 2> {
  using Codes = std::int8_t __attribute__((vector_size(sizeof(Vec))));
  using Signed = std::int16_t __attribute__((vector_size(sizeof(Vec))));

  template <std::size_t kWord, std::size_t... kPlaces>
  static Codes doubled(Codes codes, std::index_sequence<kPlaces...> /*places*/) {
    return __builtin_shufflevector(codes, codes,
                                   (kPlaces / 4 * 4 + 2 * kWord + kPlaces % 4 / 2)...);
  }

  static Vec one(const std::byte* at, int word) {
    const std::make_index_sequence<sizeof(Vec)> places;
    const auto codes = load<Codes>(at);
    const Codes two = word == 0 ? doubled<0>(codes, places) : doubled<1>(codes, places);
    return std::bit_cast<Vec>(std::bit_cast<Signed>(two) >> 8);
  }
};

/// Widens int8 codes to floats, for activations that are not quantised.
struct PanelOfInt8Floats : PanelReader<PanelOfInt8Floats, Format::kFloat, 4, 4> {
  using Signed = std::int32_t __attribute__((vector_size(sizeof(Vec))));

  static Vec one(const std::byte* at, int word) {
    const Signed codes = std::bit_cast<Signed>(load<Bits>(at) << (24 - 8 * word)) >> 24;
    return __builtin_convertvector(codes, Vec);
  }
};

/// Widens fp8 codes to floats, in kRunUnit.
struct PanelOfFloat8 : PanelReader<PanelOfFloat8, Format::kFloat, 2, 2> {
  using Signed = std::int16_t __attribute__((vector_size(sizeof(Vec))));

  template <int kVectors>
  [[gnu::always_inline]] static std::array<Vec, kVectors> read(const std::byte* line, int word) {
    std::array<Vec, kVectors> words{};
#pragma GCC unroll 4
    for (Index v = 0; v < kVectors; v += 2) {
      const auto both = load<Pairs>(line + v * kLanes * kBytes);
      const auto high = std::bit_cast<Signed>(word == 0 ? both << 8 : both & 0xFF00);
      const auto [first, second] = widen_moved_float8(std::bit_cast<Pairs>(high >> 1));
      words[v] = first;
      words[v + 1] = second;
    }
    return words;
  }
};

#ifdef LATENTA_BFLOAT16_DOT
/// Widens fp8 codes to pairs of bfloat16, in kRunUnit.
struct PanelOfFloat8Pairs : PanelReader<PanelOfFloat8Pairs, Format::kBFloat16Pair, 2, 1> {
  static constexpr int kSums = kRegisters / 2;  // The tables take five registers.

  template <int kVectors>
  [[gnu::always_inline]] static std::array<Vec, kVectors> read(const std::byte* line,
                                                               int /*word*/) {
    std::array<Vec, kVectors> words{};
#pragma GCC unroll 4
    for (Index v = 0; v < kVectors; v += 2) {
      const auto [first, second] = widen_codes_mingled(load(line + v * kLanes * kBytes));
      words[v] = first;
      words[v + 1] = second;
    }
    return words;
  }

  static std::array<Vec, 2> in_order(Vec first, Vec second) { return unmingle(first, second); }
};
#endif

/// Calls `body.operator()<Reader>()` with the reader from `dtype` to `format`.
template <typename Body>
void with_panel_reader(Format format, DType dtype, const Body& body) {
  using OfInt8 =
      std::conditional_t<kIntegersPerWord == 2, PanelOfInt8, PanelOfWords<Format::kIntegers>>;
  if (format == Format::kIntegers) return body.template operator()<OfInt8>();
#ifdef LATENTA_BFLOAT16_DOT
  if (format == Format::kBFloat16Pair && dtype == DType::kFloat8E4M3)
    return body.template operator()<PanelOfFloat8Pairs>();
  if (format == Format::kBFloat16Pair)
    return body.template operator()<PanelOfWords<Format::kBFloat16Pair>>();
#endif
  if (dtype == DType::kBFloat16) return body.template operator()<PanelOfBFloat16>();
  if (dtype == DType::kInt8) return body.template operator()<PanelOfInt8Floats>();
  if (dtype == DType::kFloat8E4M3) return body.template operator()<PanelOfFloat8>();
  if (dtype == DType::kFloat16) return body.template operator()<PanelOfFloat16>();
  body.template operator()<PanelOfWords<Format::kFloat>>();
}

}  // namespace latenta::cpu::LATENTA_ISA
