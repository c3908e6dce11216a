#include "cpu/load/quantise.hpp"

#include <algorithm>
#include <cmath>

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

}  // namespace

float largest_magnitude(DType dtype, const std::byte* source, Index count) {
  Bits largest{};  // As integers, magnitudes keep their order, and NaN is the largest.
  if (dtype == DType::kBFloat16) {
    Halves both{};
    for (Index i = 0; i < count; i += kByteRun) {
      const Halves size = load_first<Halves>(source + 2 * i, 2 * (count - i)) & 0x7FFF;
      both = size > both ? size : both;
    }
    const auto words = std::bit_cast<Bits>(both);
    largest = (words > words << 16 ? words : words << 16) & 0xFFFF0000;
    count = 0;
  }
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

float round_to_codes(const GroupedRow& row, Range part, [[maybe_unused]] float* words) {
  const float scale = row.scale_of(part.begin / row.group * row.group);
#ifdef LATENTA_BFLOAT16_DOT
  const CodeGrid grid = row.grid;
  for (; row.dtype == DType::kBFloat16 && part.size() >= kByteRun; words += kLanes) {
    const Vec pairs = load(row.values + 2 * std::exchange(part.begin, part.begin + kByteRun));
    store(words, make_pair(round_within(grid, first_of_pair(pairs) / scale),
                           round_within(grid, second_of_pair(pairs) / scale)));
  }
  with_dtype(row.dtype, [&]<DType kType>() {
    const auto codes_at = [&](Index i) {
      if (i >= part.end) return Vec{};
      return round_within(
          grid, load_values<kType>(row.values + i * size_of(kType), part.end - i) / scale);
    };
    for (Index i = part.begin; i < part.end; i += kByteRun, words += kLanes)
      store(words, pack_bfloat16(codes_at(i), codes_at(i + kLanes)));
  });
#endif
  return scale;
}

}  // namespace latenta::cpu::LATENTA_ISA
