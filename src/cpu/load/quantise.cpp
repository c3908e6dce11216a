#include "cpu/load/quantise.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#include "cpu/simd/bytes.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

template <DType kStored>
Bytes codes_of(Vec values, bool through_float16) {
  return narrow_to<kStored>(through_float16 ? from_float16(to_float16(values)) : values);
}

/// A value's code is value / scale + offset. A scale of 0 gives zeros.
struct Coding {
  float scale;
  float offset = 0;
  bool through_float16 = false;
};

template <DType kStored>
void quantise(DType dtype, const std::byte* source, Index count, const Coding coding,
              std::byte* target) {
  const float divisor = coding.scale == 0 ? INFINITY : coding.scale;
  with_dtype(dtype, [&]<DType kType>() {
    for (Index i = 0; i < count; i += kLanes) {
      Vec values = load_values<kType>(source + i * size_of(kType), count - i) / divisor;
      if constexpr (kStored == DType::kInt8) values += coding.offset;
      store_first(target + i, codes_of<kStored>(values, coding.through_float16), count - i);
    }
  });
}

/// Returns the larger magnitude in each pair of bfloat16 values, as the bits of a float.
Bits largest_of_pairs(const std::byte* source, Index count) {
  Halves both{};
#pragma GCC unroll 4
  for (Index i = 0; i < count; i += kByteRun) {
    const Halves size = load_first<Halves>(source + 2 * i, 2 * (count - i)) & 0x7FFF;
    both = size > both ? size : both;
  }
  const auto words = std::bit_cast<Bits>(both);
  return (words > words << 16 ? words : words << 16) & 0xFFFF0000;
}

#ifdef LATENTA_BFLOAT16_DOT
/// Stores the codes of `part` of one group, and returns their scale.
float code_block(const GroupedRow& row, Range part, float* words) {
  const float scale = row.scale_of(part.begin / row.group * row.group);
  with_dtype(row.dtype, [&]<DType kType>() {
    const auto codes_at = [&](Index i) {
      if (i >= part.end) return Vec{};
      return round_within(
          row.grid, load_values<kType>(row.values + i * size_of(kType), part.end - i) / scale);
    };
    for (Index i = part.begin; i < part.end; i += kByteRun, words += kLanes)
      store(words, pack_bfloat16(codes_at(i), codes_at(i + kLanes)));
  });
  return scale;
}

/// Does the same for all rows, where each group is kWeightBlock bfloat16 values. From a group's
/// values to its scale is a chain of about 70 cycles, so one pass finds all scales, four at a time.
/// It also copies the values, as rows that are a power of two apart would not stay in L1.
void code_whole_groups(const CodedRows rows, Range part, Prefetcher& shared) {
  const CodeGrid grid = rows.first.grid;
  const Index groups = part.size() / kWeightBlock;
  Prefetcher ahead = shared;
  const Pace pace = ahead.pace_for(kWeightBlock / 2);
  const auto larger = [](Vec a, Vec b) {
    const Bits first = bits_of(a);
    const Bits second = bits_of(b);
    return from_bits(first > second ? first : second);
  };
  for (Index row = 0; row < rows.count; row += 4) {
    for (Index group = 0; group < groups; ++group) {
      std::array<Vec, 4> sizes{};
#pragma GCC unroll 4
      for (Index i = 0; i < 4; ++i) {
        const Index own = std::min(row + i, rows.count - 1);
        const std::byte* values =
            rows.first.values + own * rows.stride + 2 * (part.begin + group * kWeightBlock);
        sizes[i] = from_bits(largest_of_pairs(values, kWeightBlock));
        std::memcpy(rows.words + own * rows.pitch + group * kWeightBlock / 2, values,
                    2 * kWeightBlock);
      }
      const Vec four = larger(sum_groups<1>(sizes, larger), splat(kLeastGroupSize)) / grid.largest;
      store_first(rows.scales + group * rows.count + row, load<std::array<float, 4>>(&four),
                  4 * (rows.count - row));
    }
  }
  for (Index row = 0; row < rows.count; ++row) {
    for (Index group = 0; group < groups; ++group) {
      const Vec scale = splat(rows.scales[group * rows.count + row]);
      float* words = rows.words + row * rows.pitch + group * kWeightBlock / 2;
#pragma GCC unroll 4
      for (Index i = 0; i < kWeightBlock / 2; i += kLanes) {
        const Vec pairs = load(words + i);
        store(words + i, make_pair(round_within(grid, first_of_pair(pairs) / scale),
                                   round_within(grid, second_of_pair(pairs) / scale)));
      }
      ahead.step(pace);
    }
  }
  shared = ahead;
}
#endif

}  // namespace

float largest_magnitude(DType dtype, const std::byte* source, Index count) {
  Bits largest{};  // As integers, magnitudes keep their order, and NaN is the largest.
  if (dtype == DType::kBFloat16) largest = largest_of_pairs(source, std::exchange(count, 0));
  with_dtype(dtype, [&]<DType kType>() {
    for (Index i = 0; i < count; i += kLanes) {
      const Bits size =
          bits_of(load_values<kType>(source + i * size_of(kType), count - i)) & 0x7FFFFFFF;
      largest = size > largest ? size : largest;
    }
  });
  return from_bits(joined(largest, 1, [](Bits a, Bits b) { return a > b ? a : b; }))[0];
}

void quantise_latent(DType dtype, const std::byte* source, const Cache& cache, PageRow row,
                     bool through_float16) {
  const Part part = cache.latent();
  std::byte* const codes = part.codes.at(row.page, row.row);
  const Index gap = part.codes.gap;
  const Index count = part.width / part.groups;
  with_byte_dtype(part.storage, [&]<DType kStored>() {
    for (Index g = 0; g < part.groups; ++g) {
      const std::byte* values = source + g * count * size_of(dtype);
      std::byte* scale = part.scales.at(row.page, row.row) + g * part.scale_step;
      if (!cache.format.static_scale)
        write(scale, part.scale_for(largest_magnitude(dtype, values, count)));
      const Coding coding{read<float>(scale), 0, through_float16 && kStored == DType::kInt8};
      for (Index i = g * count, end = i + count, run = 0; i < end; i += run) {
        run = gap == 0 ? count : std::min(kStrip - i % kStrip, end - i);
        quantise<kStored>(dtype, source + i * size_of(dtype), run, coding,
                          codes + across_strips(i, gap));
      }
    }
  });
}

void store_int8_row(const float* source, Index count, float factor, bool through_float16,
                    std::byte* target) {
  for (Index i = 0; i < count; i += kLanes) {
    store_first(target + i, codes_of<DType::kInt8>(load(source + i) * factor, through_float16),
                count - i);
  }
}

float round_to_int8(DType dtype, const std::byte* source, Index count, std::byte* target) {
  const float scale = largest_magnitude(dtype, source, count) / kLargestInt8;
  quantise<DType::kInt8>(dtype, source, count, {scale}, target);
  return scale;
}

void quantise_input(const TensorView& input, const Projection& projection,
                    const QuantisedRows& target, int threads) {
  const std::optional<RowQuantiser> quantiser = quantiser_of(projection);
  if (!quantiser) return;
  const float offset = quantiser->offset ? read<float>(quantiser->offset->at(0)) : 0;
  const auto quantise_row = [&](Index token, int /*thread*/) {
    const std::byte* row = input.at(token);
    const float largest = largest_magnitude(input.dtype, row, input.shape[1]);
    const float scale =
        quantiser->scale ? read<float>(quantiser->scale->at(0)) : largest / kLargestInt8;
    quantise<DType::kInt8>(input.dtype, row, input.shape[1],
                           {scale, offset, target.through_float16}, target.values.at(token));
    // A static scale is part of the columns'. int8 has no NaN, so the row's factor carries it.
    write(target.scales.at(token), quantiser->scale ? (std::isnan(largest) ? largest : 1) : scale);
  };
  parallel_for(input.shape[0], threads_for(static_cast<double>(4 * input.size()), threads),
               quantise_row);
}

float GroupedRow::scale_of(Index first) const {
  const float largest =
      largest_magnitude(dtype, values + first * size_of(dtype), std::min(group, width - first));
  return std::max(largest, kLeastGroupSize) / grid.largest;
}

void round_groups(const GroupedRow& row, Range part, float* values) {
  for (Index first = part.begin / row.group * row.group; first < part.end; first += row.group) {
    const float scale = row.scale_of(first);
    const Index end = std::min(first + row.group, part.end);
    for (Index i = std::max(first, part.begin); i < end; i += kLanes) {
      float* at = values + (i - part.begin);
      const Index bytes = 4 * (end - i);
      store_first(at, round_within(row.grid, load_first<Vec>(at, bytes) / scale) * scale, bytes);
    }
  }
}

void round_to_codes([[maybe_unused]] const CodedRows& rows, [[maybe_unused]] Range part,
                    [[maybe_unused]] Prefetcher& ahead) {
#ifdef LATENTA_BFLOAT16_DOT
  GroupedRow one = rows.first;
  if (one.dtype == DType::kBFloat16 && one.group == kWeightBlock && part.size() % kWeightBlock == 0)
    return code_whole_groups(rows, part, ahead);
  const Pace pace = ahead.pace_for(part.size());
  for (Index row = 0; row < rows.count; ++row, one.values += rows.stride) {
    for (Index k = 0; k < part.size(); k += kWeightBlock) {
      const Range block{part.begin + k, std::min(part.begin + k + kWeightBlock, part.end)};
      rows.scales[k / kWeightBlock * rows.count + row] =
          code_block(one, block, rows.words + row * rows.pitch + k / 2);
    }
    ahead.step(pace);
  }
#endif
}

}  // namespace latenta::cpu::LATENTA_ISA
