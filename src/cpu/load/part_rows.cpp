#include "cpu/load/part_rows.hpp"

#include <algorithm>
#include <array>

#include "cpu/load/quantise.hpp"
#include "cpu/load/rows.hpp"
#include "cpu/simd/blocks.hpp"
#include "cpu/simd/codes.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// The most channels that are widened at once, on the stack.
constexpr Index kPiece = 512;

/// Channels of a part whose codes are stored together, `offset` bytes after the row's first code.
struct Piece {
  Index first;
  Index count;
  Index offset;
};

std::byte* start_of(const Place& place, PageRow at) { return place.at(at.page, at.row); }

template <typename Body>
void for_each_piece(const Part& part, Range channels, const Body& body) {
  const Place& place = part.codes;
  for (Index first = channels.begin; first < channels.end;) {
    Index count = std::min(channels.end - first, kPiece);
    if (place.gap > 0) {
      const Index left = place.pitch - (place.lead + bytes_of(part.storage, first)) % place.pitch;
      count = std::min(count, channels_in(part.storage, left));
    }
    body(Piece{first, count, part.code_offset(first)});
    first += count;
  }
}

/// Calls `body(part, own, index)` for each part that has some of `channels`. `own` counts them from
/// the part's first channel, and `index` is the number of the role's channels that come before.
template <typename Body>
void for_each_part(const Cache& cache, Channels channels, const Body& body) {
  for (const Part& part : cache.format) {
    Range& rest = part.role == Role::kRope ? channels.rope : channels.latent;
    const Range own{std::max<Index>(rest.begin, 0), std::min(rest.end, part.width)};
    if (own.begin < own.end) body(part, own, own.begin - rest.begin);
    rest = {rest.begin - part.width, rest.end - part.width};
  }
}

std::byte* values_of(const ValueRows& rows, const Part& part, Index index) {
  return (part.role == Role::kRope ? rows.rope : rows.latent) + index * size_of(rows.dtype);
}

template <typename Body>
void with_code_dtype(DType dtype, const Body& body) {
  if (dtype == DType::kFloat4E2M1) return body.template operator()<DType::kFloat4E2M1>();
  with_byte_dtype(dtype, body);
}

/// Every e4m3 value, by its byte.
constexpr std::array<float, 256> kFloat8Values = [] {
  std::array<float, 256> values{};
  for (std::uint32_t byte = 0; byte < 0x7F; ++byte) {
    values[byte] = byte < 8 ? static_cast<float>(byte) / 512
                            : std::bit_cast<float>((byte << 20) + ((127 - 7) << 23));
    values[byte + 0x80] = -values[byte];
  }
  values[0x7F] = values[0xFF] = std::numeric_limits<float>::quiet_NaN();
  return values;
}();

float scale_at(DType dtype, const std::byte* address) {
  if (dtype == DType::kFloat32) return read<float>(address);
  const auto byte = std::to_integer<std::uint32_t>(*address);
  return dtype == DType::kFloat8E8M0 ? from_e8m0(byte) : kFloat8Values[byte];
}

void store_scale(DType dtype, std::byte* address, float scale) {
  if (dtype == DType::kFloat32) return write(address, scale);
  *address = static_cast<std::byte>(dtype == DType::kFloat8E8M0
                                        ? std::bit_cast<std::uint32_t>(scale) >> 23
                                        : narrow_to<DType::kFloat8E4M3>(splat(scale))[0]);
}

/// The channels of a piece that share a scale end at `end`; the scale is stored at `offset`.
struct Stretch {
  Index end;
  Index offset;
};

/// They are the same in every row, so the divisions are done once for a tile.
std::span<const Stretch> stretches_of(const Part& part, Piece piece,
                                      std::array<Stretch, kPiece>& buffer) {
  if (part.groups == 0) return {};
  const Index size = part.width / part.groups;
  std::size_t count = 0;
  for (Index group = piece.first / size; group * size < piece.first + piece.count; ++group) {
    buffer[count++] = {std::min((group + 1) * size - piece.first, piece.count),
                       part.scale_offset(group)};
  }
  return {buffer.data(), count};
}

template <DType kType>
void widen_to_floats(const std::byte* codes, Index count, float* values) {
  for (Index i = 0; i < count; i += kByteRun, codes += bytes_of(kType, kByteRun)) {
    const auto [low, high] =
        count - i >= kByteRun ? widen_run<kType>(codes) : widen_run<kType>(codes, count - i);
    store(values + i, low * kRunUnit<kType>);
    store(values + i + kLanes, high * kRunUnit<kType>);
  }
}

void apply_scales(DType dtype, const std::byte* scales, std::span<const Stretch> stretches,
                  float* values) {
  Index i = 0;
  for (const auto [end, offset] : stretches) {
    const float scale = scale_at(dtype, scales + offset);
    for (; i + kLanes <= end; i += kLanes) store(values + i, load(values + i) * scale);
    for (; i < end; ++i) values[i] *= scale;
  }
}

#ifdef LATENTA_BFLOAT16_DOT
constexpr Index kRowsAhead = 2;

/// What a scale's byte adds to both exponents of a pair, where all results are normal numbers.
constexpr std::array<std::uint32_t, 256> kExponentSteps = [] {
  static_assert(kRunUnit<DType::kFloat8E4M3> == 1 << 8);
  std::array<std::uint32_t, 256> steps{};
  for (int byte = 127 - 100; byte <= 127 + 100; ++byte)
    steps[byte] = static_cast<std::uint16_t>((byte - 127 + 8) * 128) * 0x10001U;
  return steps;
}();

/// e4m3 codes times powers of two, straight to bfloat16, with a scale for each kGroup codes.
/// Returns false for a scale that this cannot take.
template <Index kGroup>
bool widen_by_powers(const std::byte* codes, const std::byte* scales, Index count,
                     std::byte* target) {
  unsigned furthest = 0;
  for (Index i = 0; i < count; i += kCodeRun) {
    const std::array<Vec, 2> runs = widen_codes(load(codes + i));
#pragma GCC unroll 2
    for (Index run = 0; run < 2; ++run) {
      const Index first = i + run * kByteRun;
      const auto byte = std::to_integer<unsigned>(scales[static_cast<std::size_t>(first) / kGroup]);
      furthest = std::max(furthest, byte - (127 - 100));
      const auto step = std::bit_cast<Halves>(Bits{} + kExponentSteps[byte]);
      const auto values = std::bit_cast<Halves>(runs[run]);
      store(target + 2 * first, values + values - 1 < 0xFF00 ? values + step : values);  // 0, NaN
    }
  }
  return furthest <= 200;
}
#endif

template <DType kType>
void widen_blocks(const Part& part, PageRow row, Range blocks, std::byte* floats) {
  const Index code_step = part.block_step;
  const Index scale_step = part.scale_step;
  const std::byte* codes = start_of(part.codes, row) + blocks.begin * code_step;
  const std::byte* scales = start_of(part.scales, row) + blocks.begin * scale_step;
  for (Index b = blocks.size(); b > 0; --b, codes += code_step, scales += scale_step) {
    const Vec scale = block_scale(scales);
#pragma GCC unroll 8
    for (Index i = 0; i < kBlock; i += kLanes, floats += sizeof(Vec))
      store(floats, block_codes<kType>(codes, i) * scale);
  }
}

void read_blocks(const Part& part, Piece piece, std::span<const PageRow> rows, DType dtype,
                 std::byte* target, Index pitch) {
  const auto widen =
      part.storage == DType::kInt4 ? widen_blocks<DType::kInt4> : widen_blocks<DType::kInt8>;
  const Range blocks{piece.first / kBlock, ceil_div(piece.first + piece.count, kBlock)};
  const bool is_direct = dtype == DType::kFloat32 && blocks.size() * kBlock == piece.count;
  alignas(kCacheLine) std::array<float, kPiece + 2 * kBlock> values;
  for (const PageRow& row : rows) {
    widen(part, row, blocks, is_direct ? target : reinterpret_cast<std::byte*>(values.data()));
    if (!is_direct) store_row(values.data() + piece.first % kBlock, piece.count, 1, dtype, target);
    target += pitch;
  }
}

void read_piece(const Part& part, Piece piece, std::span<const PageRow> rows, DType dtype,
                std::byte* target, Index pitch) {
  if (part.has_blocks()) return read_blocks(part, piece, rows, dtype, target, pitch);
  if (part.storage == dtype) {
    for (const PageRow& row : rows) {
      std::memcpy(target, start_of(part.codes, row) + piece.offset, bytes_of(dtype, piece.count));
      target += pitch;
    }
    return;
  }
  alignas(kCacheLine) std::array<float, kPiece> values;
  std::array<Stretch, kPiece> buffer;
  const std::span<const Stretch> stretches = stretches_of(part, piece, buffer);
#ifdef LATENTA_BFLOAT16_DOT
  const bool by_powers = dtype == DType::kBFloat16 && part.storage == DType::kFloat8E4M3 &&
                         part.groups > 0 && part.scale == DType::kFloat8E8M0 &&
                         piece.count % kCodeRun == 0 && widens_codes_quickly() &&
                         piece.first == 0 && part.scale_interleave == 1 &&
                         (part.width == 32 * part.groups || part.width == 64 * part.groups);
  const auto widen = part.width == 32 * part.groups ? widen_by_powers<32> : widen_by_powers<64>;
#endif
  for (const PageRow& row : rows) {
    const std::byte* codes = start_of(part.codes, row) + piece.offset;
    std::byte* own = std::exchange(target, target + pitch);
#ifdef LATENTA_BFLOAT16_DOT
    if (by_powers && &rows.back() - &row >= kRowsAhead) {
      const PageRow later = (&row)[kRowsAhead];
      __builtin_prefetch(start_of(part.scales, later));
      for (Index i = 0; i < piece.count + kCacheLine; i += kCacheLine)
        __builtin_prefetch(start_of(part.codes, later) + i);
    }
    if (by_powers && widen(codes, start_of(part.scales, row), piece.count, own)) continue;
#endif
    if (is_code(part.storage)) {
      with_code_dtype(part.storage, [&]<DType kType>() {
        widen_to_floats<kType>(codes, piece.count, values.data());
      });
    } else {
      load_row(part.storage, codes, piece.count, values.data());
    }
    if (part.groups > 0)
      apply_scales(part.scale, start_of(part.scales, row), stretches, values.data());
    store_row(values.data(), piece.count, 1, dtype, own);
  }
}

void store_codes(const float* values, Index count, float scale, DType storage, bool through_float16,
                 std::byte* codes) {
  if (!is_code(storage)) return store_row(values, count, 1, storage, codes);
  const float divisor = scale == 0 ? std::numeric_limits<float>::infinity() : scale;
  with_code_dtype(storage, [&]<DType kType>() {
    for (Index i = 0; i < count; i += kLanes) {
      Vec ratios = load(values + i) / divisor;
      if (kType == DType::kInt8 && through_float16) ratios = from_float16(to_float16(ratios));
      store_first(codes + bytes_of(kType, i), narrow_to<kType>(ratios),
                  bytes_of(kType, std::min<Index>(count - i, kLanes)));
    }
  });
}

void write_blocks(DType dtype, const std::byte* source, const Part& part, PageRow row) {
  alignas(kCacheLine) std::array<float, kBlock> values;
  for (Index block = 0; block < part.groups; ++block) {
    load_row(dtype, source + bytes_of(dtype, block * kBlock), kBlock, values.data());
    const BlockCoder coder(part.storage, [&](int i) { return values[i]; });
    write(start_of(part.scales, row) + part.scale_offset(block),
          to_float16(splat(coder.scale()))[0]);
    std::byte* codes = start_of(part.codes, row) + block * part.block_step;
    if (part.storage == DType::kInt8) {
      for (Index i = 0; i < kBlock; ++i) codes[i] = coder.int8_of(values[i]);
    } else {
      for (Index i = 0; i < kBlock / 2; ++i)
        codes[i] = coder.nibbles_of(values[i], values[kBlock / 2 + i]);
    }
  }
}

void write_part(DType dtype, const std::byte* values, const Part& part, PageRow row,
                bool through_float16) {
  alignas(kCacheLine) std::array<float, kPiece> floats;
  const Index size = part.width / std::max<Index>(part.groups, 1);
  for (Index first = 0; first < part.width; first += size) {
    float scale = 1;
    if (part.groups > 0) {
      std::byte* place = start_of(part.scales, row) + part.scale_offset(first / size);
      const float largest = largest_magnitude(dtype, values + bytes_of(dtype, first), size);
      store_scale(part.scale, place, part.scale_for(largest));
      scale = scale_at(part.scale, place);
    }
    for_each_piece(part, {first, first + size}, [&](Piece piece) {
      load_row(dtype, values + bytes_of(dtype, piece.first), piece.count, floats.data());
      store_codes(floats.data(), piece.count, scale, part.storage, through_float16,
                  start_of(part.codes, row) + piece.offset);
    });
  }
}

}  // namespace

void read_parts(const Cache& cache, std::span<const PageRow> rows, const ValueRows& target,
                const Channels& channels) {
  for_each_part(cache, channels, [&](const Part& part, Range own, Index index) {
    for_each_piece(part, own, [&](Piece piece) {
      read_piece(part, piece, rows, target.dtype,
                 values_of(target, part, index + piece.first - own.begin), target.pitch);
    });
  });
}

void prefetch_parts(const Cache& cache, std::span<const PageRow> rows, PrefetchList& list,
                    const Channels& channels) {
  // Runs of bytes that follow each other in a row are fetched as one.
  Place open;
  Index open_bytes = 0;
  const auto flush = [&] {
    for (const PageRow& row : open_bytes == 0 ? rows.first(0) : rows)
      list.add(start_of(open, row), open_bytes);
  };
  const auto add = [&](const Place& place, Index offset, Index bytes) {
    if (place.data + offset != open.data + open_bytes || place.pitch != open.pitch ||
        place.page_bytes != open.page_bytes) {
      flush();
      open = {place.data + offset, place.page_bytes, place.pitch};
      open_bytes = 0;
    }
    open_bytes += bytes;
  };
  for_each_part(cache, channels, [&](const Part& part, Range own, Index /*index*/) {
    if (part.has_blocks()) {
      // The scales are usually stored among the codes, a few bytes before them.
      const Index first = own.begin / kBlock * part.block_step;
      const Index end = ceil_div(own.end, kBlock) * part.block_step;
      const bool is_mixed = part.scale_step == part.block_step;
      return add(is_mixed ? part.scales : part.codes, first, end - first);
    }
    for_each_piece(part, own, [&](Piece piece) {
      add(part.codes, piece.offset, bytes_of(part.storage, piece.count));
    });
  });
  for_each_part(cache, channels, [&](const Part& part, Range /*own*/, Index /*index*/) {
    if (part.groups > 0 && part.scale_step != part.block_step)
      add(part.scales, 0, bytes_of(part.scale, part.groups));
  });
  flush();
}

void write_row(const ValueRows& source, const Cache& cache, PageRow row, bool through_float16) {
  const bool is_fast = cache.reader != Reader::kParts;
  for_each_part(cache, {}, [&](const Part& part, Range /*own*/, Index index) {
    const std::byte* values = values_of(source, part, index);
    if (is_fast && part.groups > 0) {
      quantise_latent(source.dtype, values, cache, row, through_float16);
    } else if (is_fast && part.storage == source.dtype) {
      copy_strips(start_of(part.codes, row), part.codes.gap, values, 0,
                  bytes_of(part.storage, part.width));
    } else if (part.has_blocks()) {
      write_blocks(source.dtype, values, part, row);
    } else {
      write_part(source.dtype, values, part, row, through_float16);
    }
  });
}

}  // namespace latenta::cpu::LATENTA_ISA
