// A reader converts a stored row to vectors of words. `read` takes the next `left` values and no
// more; if they are fewer than the kValues that fill a vector, zeros follow. `repeat` takes kValues
// / kGroups values, and gives them to each of kGroups groups of lanes. `across` makes a row of a
// panel from as many stored rows as a word has values.
#pragma once

#include <array>
#include <utility>

#include "cpu/matmul/format.hpp"
#include "cpu/simd/blocks.hpp"
#include "cpu/simd/codes.hpp"
#include "format/strips.hpp"

namespace latenta::cpu::LATENTA_ISA {

template <typename V, int kGroups>
V load_for_groups(const std::byte* source) {
  if constexpr (kGroups == 1) {
    return load<V>(source);
  } else {
    return load_repeated<V, kGroups>(source);
  }
}

template <DType kType>
struct FloatReader {
  static constexpr Format kFormat = Format::kFloat;
  static constexpr Index kValues = kLanes;
  static constexpr Index kSize = size_of(kType);
  static Vec read(const std::byte* source, Index left) { return load_values<kType>(source, left); }

  template <int kGroups>
  static Vec repeat(const std::byte* source) {
    if constexpr (kType == DType::kBFloat16 && kGroups > 1) {
      return repeat_bfloat16<kGroups>(source);
    } else {
      return to_floats<kType>(load_for_groups<Stored<kType>, kGroups>(source));
    }
  }

  template <int kVectors>
  static std::array<Vec, kVectors> across(const std::byte* const* rows, Index first) {
    std::array<Vec, kVectors> words{};
#pragma GCC unroll 4
    for (Index v = 0; v < kVectors; ++v)
      words[v] = read(rows[0] + (first + v * kLanes) * kSize, kValues);
    return words;
  }
};

struct PairReader {
  static constexpr Format kFormat = Format::kBFloat16Pair;
  static constexpr Index kValues = Index{2} * kLanes;
  static constexpr Index kSize = 2;
  static Vec read(const std::byte* source, Index left) { return load_first<Vec>(source, left * 2); }

  template <int kGroups>
  static Vec repeat(const std::byte* source) {
    return load_for_groups<Vec, kGroups>(source);
  }

#ifdef LATENTA_BFLOAT16_DOT
  template <int kVectors>
  static std::array<Vec, kVectors> across(const std::byte* const* rows, Index first) {
    std::array<Vec, kVectors> words{};
#pragma GCC unroll 2
    for (Index v = 0; v < kVectors; v += 2) {
      const Vec even = load(rows[0] + (first + v * kLanes) * kSize);
      const Vec odd = in_register(load(rows[1] + (first + v * kLanes) * kSize));
      words[v] = zip_bfloat16<0>(even, odd);
      words[v + 1] = zip_bfloat16<1>(even, odd);
    }
    return words;
  }
#endif
};

struct Int8Reader {
  static constexpr Format kFormat = Format::kIntegers;
  static constexpr Index kValues = Index{kIntegersPerWord} * kLanes;
  static constexpr Index kSize = 1;
  using Stored = std::conditional_t<kIntegersPerWord == 2, Shorts, Vec>;

  static Vec as_words(Shorts bytes) { return std::bit_cast<Vec>(widen_bytes(bytes)); }
  static Vec as_words(Vec bytes) { return bytes; }

  static Vec read(const std::byte* source, Index left) {
    return as_words(load_first<Stored>(source, left));
  }

  template <int kGroups>
  static Vec repeat(const std::byte* source) {
    return as_words(load_for_groups<Stored, kGroups>(source));
  }
};

#ifdef LATENTA_BFLOAT16_DOT
/// Reads 8-bit codes as bfloat16, which holds them all, in kRunUnit.
template <DType kType>
struct CodeReader {
  static constexpr Format kFormat = Format::kBFloat16Pair;
  static constexpr Index kValues = kByteRun;
  static constexpr Index kSize = 1;
  static Vec read(const std::byte* source, Index left) {
    const auto [low, high] =
        left >= kValues ? widen_run<kType>(source) : widen_run<kType>(source, left);
    return pack_bfloat16(low, high);
  }

  /// This may be called only if `widens_codes_quickly`.
  template <int kVectors>
  static std::array<Vec, kVectors> across(const std::byte* const* rows, Index first) {
    static_assert(kVectors == 4);
    return zip_codes<kType>(load(rows[0] + first), load(rows[1] + first));
  }
};
#endif

/// This makes only rows of panels. The caller multiplies them by kUnit times their scale.
template <DType kType>
struct ScaledReader {
  static constexpr Format kFormat = Format::kFloat;
  static constexpr Index kValues = kLanes;
  static constexpr Index kSize = 1;
  static constexpr float kUnit = kRunUnit<kType>;

  template <int kVectors>
  static std::array<Vec, kVectors> across(const std::byte* const* rows, Index first) {
    std::array<Vec, kVectors> words{};
#pragma GCC unroll 2
    for (Index v = 0; v < kVectors; v += 2) {
      const auto [low, high] = widen_run<kType>(rows[0] + first + v * kLanes);
      words[v] = low;
      words[v + 1] = high;
    }
    return words;
  }
};

/// Reads ggml's blocks. The values that `across` takes must not straddle a block unless they fill
/// it.
template <DType kType>
struct BlockReader {
  static constexpr Format kFormat = Format::kFloat;
  static constexpr Index kValues = kLanes;
  static constexpr Index kSize = 1;

  template <int kVectors>
  [[gnu::always_inline]] static std::array<Vec, kVectors> across(const std::byte* const* rows,
                                                                 Index first) {
    constexpr Index kTogether = std::min<Index>(kVectors, kBlock / kLanes);
    const Index channel = kTogether * kLanes == kBlock ? 0 : first % kBlock;
    const std::byte* block =
        rows[0] + static_cast<std::size_t>(first) / kBlock * block_bytes(kType);
    std::array<Vec, kVectors> words{};
#pragma GCC unroll 2
    for (Index v = 0; v < kVectors; v += kTogether, block += block_bytes(kType)) {
      const Vec scale = block_scale(block);
#pragma GCC unroll 8
      for (Index i = 0; i < kTogether; ++i)
        words[v + i] = block_codes<kType>(block + kScaleBytes, channel + i * kLanes) * scale;
    }
    return words;
  }
};

template <typename Reader>
constexpr bool kReadsBlocks = false;
template <DType kType>
constexpr bool kReadsBlocks<BlockReader<kType>> = true;

/// Loads one strip of a row in the NZ layout, or that strip and the one `next` bytes on.
template <typename Run>
Run load_strips(const std::byte* source, Index next) {
  if constexpr (sizeof(Run) <= kStrip) {
    return load<Run>(source);
  } else {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return std::bit_cast<Run>(
          __builtin_shufflevector(load<Shorts>(source), load<Shorts>(source + next), kLane...));
    }(std::make_integer_sequence<int, 2 * kLanes>());
  }
}

/// Makes the same rows of a panel as Reader, from rows in the NZ layout.
template <typename Reader>
struct InStrips : Reader {
  /// `first` is in bytes, and `next` from one strip to the next.
  template <int kVectors>
  static std::array<Vec, kVectors> across(const std::byte* const* rows, Index first, Index next) {
    constexpr Index kRows = values_per_word(Reader::kFormat);
    constexpr Index kBytes = Index{kVectors} * kLanes * Reader::kSize;
    if constexpr (std::is_same_v<Reader, PairReader> && sizeof(Vec) == 2 * kStrip) {
      if (rows[1] == rows[0] + kStrip) [[likely]] {  // A vector then has a strip of both.
        std::array<Vec, kVectors> words{};
#pragma GCC unroll 4
        for (Index v = 0; v < kVectors; ++v)
          words[v] = zip_halves(load<Pairs>(rows[0] + first + v * next));
        return words;
      }
    }
    // These copies stay in registers.
    std::array<std::array<Run, kBytes / sizeof(Run)>, kRows> plain;
    std::array<const std::byte*, kRows> starts{};
#pragma GCC unroll 2
    for (Index row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (Index at = 0; at < kBytes; at += Index{sizeof(Run)})
        plain[row][at / sizeof(Run)] =
            load_strips<Run>(rows[row] + first + at / kStrip * next + at % kStrip, next);
      starts[row] = reinterpret_cast<const std::byte*>(plain[row].data());
    }
    return Reader::template across<kVectors>(starts.data(), 0);
  }

 private:
  /// Reader loads this much at once.
  using Run = std::conditional_t<Reader::kFormat == Format::kFloat, Shorts, Pairs>;

  static Vec zip_halves(Pairs both) {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return std::bit_cast<Vec>(
          __builtin_shufflevector(both, both, (kLane / 2 + kLane % 2 * kLanes)...));
    }(std::make_integer_sequence<int, 2 * kLanes>());
  }
};

/// Calls `body.operator()<Reader>()` with the reader from `dtype` to `format`.
template <typename Body>
void with_reader(Format format, DType dtype, const Body& body) {
  if constexpr (kBFloat16Format == Format::kBFloat16Pair) {
    if (format == Format::kBFloat16Pair) return body.template operator()<PairReader>();
  }
  if (format == Format::kIntegers) return body.template operator()<Int8Reader>();
  with_dtype(dtype, [&]<DType kType>() { body.template operator()<FloatReader<kType>>(); });
}

}  // namespace latenta::cpu::LATENTA_ISA
