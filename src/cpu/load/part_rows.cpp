#include "cpu/load/part_rows.hpp"

#include <algorithm>
#include <array>

#include "cpu/load/quantise.hpp"
#include "cpu/load/rows.hpp"
#include "cpu/simd/codes.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// The most channels that are widened at once, on the stack.
constexpr Index kPiece = 512;

/// Channels of a part whose codes lie together, `offset` bytes after the row's first.
struct Piece {
  Index first;
  Index count;
  Index offset;
};

/// A part within its pages.
class StoredPart {
 public:
  StoredPart(const LatentCache& cache, const RowPart& part)
      : part_(part), pages_(part.is_rope ? rope_pages_of(cache) : cache.latent) {}

  [[nodiscard]] std::byte* codes(PageRow at) const { return start(part_.codes, at); }
  [[nodiscard]] std::byte* scales(PageRow at) const { return start(part_.scales, at); }

  template <typename Body>
  void for_each_piece(Range channels, const Body& body) const {
    const BytePlace& place = part_.codes;
    for (Index first = channels.begin; first < channels.end;) {
      const Index room =
          place.pitch - (place.offset + bytes_of(part_.storage, first)) % place.pitch;
      const Index count =
          std::min({channels.end - first, channels_in(part_.storage, room), kPiece});
      body(Piece{first, count, code_offset(part_, pages_.shape[1], first)});
      first += count;
    }
  }

 private:
  [[nodiscard]] std::byte* start(const BytePlace& place, PageRow at) const {
    return pages_.at(at.page) + start_of(place, pages_.shape[1], at.row);
  }

  const RowPart& part_;
  const TensorView& pages_;
};

/// Calls `body(part, values)` with the place of each part's first channel in a row of `rows`.
template <typename Body>
void for_each_part(const LatentCache& cache, const ValueRows& rows, const Body& body) {
  std::array next{rows.latent, rows.rope};
  for (const RowPart& part : cache.parts) {
    std::byte*& values = next[part.is_rope ? 1 : 0];
    body(part, values);
    values += part.width * size_of(rows.dtype);
  }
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

/// The channels of a piece that share a scale end at `end`; the scale lies at `offset`.
struct Stretch {
  std::int32_t end;
  std::int32_t offset;
};

/// The same in every row, so the divisions are done once for a tile.
std::span<const Stretch> stretches_of(const RowPart& part, Piece piece,
                                      std::array<Stretch, kPiece>& room) {
  if (part.groups == 0) return {};
  const Index size = part.width / part.groups;
  std::size_t count = 0;
  for (Index group = piece.first / size; group * size < piece.first + piece.count; ++group) {
    room[count++] = {
        static_cast<std::int32_t>(std::min((group + 1) * size - piece.first, piece.count)),
        static_cast<std::int32_t>(scale_offset(part, group))};
  }
  return {room.data(), count};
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

void read_piece(const RowPart& part, const StoredPart& stored, Piece piece,
                std::span<const PageRow> rows, DType dtype, std::byte* target, Index pitch) {
  if (part.storage == dtype) {
    for (const PageRow& row : rows) {
      std::memcpy(target, stored.codes(row) + piece.offset, bytes_of(dtype, piece.count));
      target += pitch;
    }
    return;
  }
  alignas(kCacheLine) std::array<float, kPiece> values;
  std::array<Stretch, kPiece> room;
  const std::span<const Stretch> stretches = stretches_of(part, piece, room);
#ifdef LATENTA_BFLOAT16_DOT
  const bool by_powers = dtype == DType::kBFloat16 && part.storage == DType::kFloat8E4M3 &&
                         part.groups > 0 && part.scale == DType::kFloat8E8M0 &&
                         piece.count % kCodeRun == 0 && widens_codes_quickly() &&
                         piece.first == 0 && part.scale_interleave == 1 &&
                         (part.width == 32 * part.groups || part.width == 64 * part.groups);
  const auto widen = part.width == 32 * part.groups ? widen_by_powers<32> : widen_by_powers<64>;
#endif
  for (const PageRow& row : rows) {
    const std::byte* codes = stored.codes(row) + piece.offset;
    std::byte* own = std::exchange(target, target + pitch);
#ifdef LATENTA_BFLOAT16_DOT
    if (by_powers && &rows.back() - &row >= kRowsAhead) {
      const PageRow later = (&row)[kRowsAhead];
      __builtin_prefetch(stored.scales(later));
      for (Index i = 0; i < piece.count + kCacheLine; i += kCacheLine)
        __builtin_prefetch(stored.codes(later) + i);
    }
    if (by_powers && widen(codes, stored.scales(row), piece.count, own)) continue;
#endif
    if (is_code(part.storage)) {
      with_code_dtype(part.storage, [&]<DType kType>() {
        widen_to_floats<kType>(codes, piece.count, values.data());
      });
    } else {
      load_row(part.storage, codes, piece.count, values.data());
    }
    if (part.groups > 0) apply_scales(part.scale, stored.scales(row), stretches, values.data());
    store_row(values.data(), piece.count, 1, dtype, own);
  }
}

void store_codes(const float* values, Index count, float scale, DType storage, std::byte* codes) {
  if (!is_code(storage)) return store_row(values, count, 1, storage, codes);
  const float divisor = scale == 0 ? std::numeric_limits<float>::infinity() : scale;
  with_code_dtype(storage, [&]<DType kType>() {
    for (Index i = 0; i < count; i += kLanes) {
      store_first(codes + bytes_of(kType, i), narrow_to<kType>(load(values + i) / divisor),
                  bytes_of(kType, std::min<Index>(count - i, kLanes)));
    }
  });
}

}  // namespace

DType exact_dtype_of(const LatentCache& cache) {
  // A code has at most 8 significant bits, as bfloat16 does; a float code and an e4m3 scale 4 each.
  const auto fits = [](const RowPart& part) {
    if (!is_code(part.storage)) return part.storage == DType::kBFloat16;
    return part.groups == 0 || part.scale == DType::kFloat8E8M0 ||
           (part.scale == DType::kFloat8E4M3 && part.storage != DType::kInt8);
  };
  const bool narrow =
      cache.rope.dtype == DType::kBFloat16 && std::ranges::all_of(cache.parts, fits);
  return narrow ? DType::kBFloat16 : DType::kFloat32;
}

void read_parts(const LatentCache& cache, std::span<const PageRow> rows, const ValueRows& target) {
  for_each_part(cache, target, [&](const RowPart& part, std::byte* values) {
    const StoredPart stored(cache, part);
    stored.for_each_piece({0, part.width}, [&](Piece piece) {
      read_piece(part, stored, piece, rows, target.dtype,
                 values + bytes_of(target.dtype, piece.first), target.pitch);
    });
  });
}

void write_parts(const ValueRows& source, const LatentCache& cache, PageRow row) {
  alignas(kCacheLine) std::array<float, kPiece> floats;
  for_each_part(cache, source, [&](const RowPart& part, const std::byte* values) {
    const StoredPart stored(cache, part);
    const Index size = part.width / std::max<Index>(part.groups, 1);
    for (Index first = 0; first < part.width; first += size) {
      float scale = 1;
      if (part.groups > 0) {
        std::byte* place = stored.scales(row) + scale_offset(part, first / size);
        const float largest =
            largest_magnitude(source.dtype, values + bytes_of(source.dtype, first), size);
        store_scale(part.scale, place, scale_for(part, largest));
        scale = scale_at(part.scale, place);
      }
      stored.for_each_piece({first, first + size}, [&](Piece piece) {
        load_row(source.dtype, values + bytes_of(source.dtype, piece.first), piece.count,
                 floats.data());
        store_codes(floats.data(), piece.count, scale, part.storage,
                    stored.codes(row) + piece.offset);
      });
    }
  });
}

void prefetch_parts(const LatentCache& cache, std::span<const PageRow> rows, PrefetchList& list) {
  // Runs of bytes that follow each other in a row are asked for as one.
  struct Run {
    const TensorView* pages = nullptr;
    Index pitch = 0;
    Range bytes;  ///< From the start of a page, for its first row
  } open;
  const auto flush = [&] {
    for (const PageRow& row : open.pages == nullptr ? rows.first(0) : rows)
      list.add(open.pages->at(row.page) + row.row * open.pitch + open.bytes.begin,
               open.bytes.size());
  };
  const auto add = [&](const RowPart& part, const BytePlace& place, Index offset, Index bytes) {
    const TensorView* pages = part.is_rope ? &rope_pages_of(cache) : &cache.latent;
    const Index first = start_of(place, pages->shape[1], 0) + offset;
    if (pages != open.pages || place.pitch != open.pitch || first != open.bytes.end) {
      flush();
      open = {pages, place.pitch, {first, first}};
    }
    open.bytes.end += bytes;
  };
  for (const RowPart& part : cache.parts) {
    StoredPart(cache, part).for_each_piece({0, part.width}, [&](Piece piece) {
      add(part, part.codes, piece.offset, bytes_of(part.storage, piece.count));
    });
  }
  for (const RowPart& part : cache.parts) {
    if (part.groups > 0) add(part, part.scales, 0, bytes_of(part.scale, part.groups));
  }
  flush();
}

}  // namespace latenta::cpu::LATENTA_ISA
