#include <algorithm>

#include "cuda/gpu.hpp"
#include "cuda/load/part_rows.cuh"
#include "cuda/load/sequences.cuh"
#include "cuda/load/slots.cuh"
#include "cuda/ops/kernels.hpp"

namespace latenta::cuda {
namespace {

constexpr int kThreads = 128;

/// A warp takes a token.
struct RowCopy {
  template <typename Args>
  RowCopy(const Args& args, const Cache& rows, const Gpu& gpu)
      : cache(rows),
        slots(args.slots),
        latent(args.latent),
        rope(args.rope),
        tokens(args.slots.shape[0]),
        latent_bytes(args.latent.shape[1] * size_of(args.latent.dtype)),
        rope_bytes(args.rope.shape[1] * size_of(args.rope.dtype)),
        error_word(gpu.error_word()) {}

  [[nodiscard]] Grid grid() const { return {ceil_div(tokens, kThreads / kWarp), kThreads}; }

  CacheRows cache;
  Strided slots;
  Strided latent;
  Strided rope;
  Index tokens;
  Index latent_bytes;
  Index rope_bytes;
  std::int32_t* error_word;
};

template <typename Unit>
LATENTA_DEVICE void copy_units(TypedRow target, TypedRow source, Index bytes) {
  constexpr Index kSize = sizeof(Unit);
  for (Index i = lane_id() * kSize; i < bytes; i += kWarp * kSize) {
    *reinterpret_cast<Unit*>(target.data + across_strips(i, target.gap)) =
        *reinterpret_cast<const Unit*>(source.data + across_strips(i, source.gap));
  }
}

LATENTA_DEVICE void copy_row(TypedRow target, TypedRow source, Index bytes) {
  if (is_aligned(target.data) && is_aligned(source.data) && bytes % kChunk == 0) {
    copy_units<Words>(target, source, bytes);
  } else {
    copy_units<std::uint16_t>(target, source, bytes);
  }
}

LATENTA_DEVICE void fill_row(std::byte* target, std::uint16_t bits, Index bytes) {
  for (Index i = lane_id(); i < bytes / 2; i += kWarp)
    reinterpret_cast<std::uint16_t*>(target)[i] = bits;
}

/// What a slot outside the cache reads as.
LATENTA_DEVICE void fill_missing(const RowCopy& c, Index token, Index slot) {
  if (slot >= 0) report(c.error_word, BadIndex::kReadCacheSlot);
  const std::uint16_t bits = slot < 0 ? 0 : 0xFFFF;  // All ones are NaN in every dtype.
  fill_row(c.latent.at(token), bits, c.latent_bytes);
  fill_row(c.rope.at(token), bits, c.rope_bytes);
}

__global__ void __launch_bounds__(kThreads, kLightResident<kThreads>)
    write_cache_kernel(const __grid_constant__ RowCopy c) {
  const Index token = grid_warp();
  const Index slot = token < c.tokens ? c.slots.index(token) : -1;
  if (slot >= c.cache.slots) {
    report(c.error_word, BadIndex::kWriteCacheSlot);
  } else if (slot >= 0) {
    if (c.cache.scale.present) {
      c.cache.quantise_latent(
          slot, [&](int i) { return load_value(c.latent.dtype, c.latent.at(token), i); });
    } else {
      copy_row(c.cache.row(c.cache.latent, slot), {c.latent.dtype, c.latent.at(token)},
               c.latent_bytes);
    }
    copy_row(c.cache.row(c.cache.rope, slot), {c.rope.dtype, c.rope.at(token)}, c.rope_bytes);
  }
}

__global__ void __launch_bounds__(kThreads, kLightResident<kThreads>)
    read_cache_kernel(const __grid_constant__ RowCopy c) {
  const Index token = grid_warp();
  if (token >= c.tokens) return;
  const Index slot = c.slots.index(token);
  if (slot >= 0 && slot < c.cache.slots) {
    if (c.cache.scale.present) {
      c.cache.dequantise_latent(slot, c.latent.dtype, c.latent.at(token));
    } else {
      copy_row({c.latent.dtype, c.latent.at(token)}, c.cache.row(c.cache.latent, slot),
               c.latent_bytes);
    }
    copy_row({c.rope.dtype, c.rope.at(token)}, c.cache.row(c.cache.rope, slot), c.rope_bytes);
  } else {
    fill_missing(c, token, slot);
  }
}

/// The same for any format, and for rows of another dtype than the cache's.
struct PartCopy : RowCopy {
  RowParts parts;
};

__global__ void __launch_bounds__(kThreads, 4)
    write_parts_kernel(const __grid_constant__ PartCopy c) {
  const Index token = grid_warp();
  const Index slot = token < c.tokens ? c.slots.index(token) : -1;
  if (slot >= c.cache.slots) {
    report(c.error_word, BadIndex::kWriteCacheSlot);
  } else if (slot >= 0) {
    const Index page = slot / c.cache.page_size;
    const Index row = slot % c.cache.page_size;
    c.parts.write(Role::kLatent, c.latent.dtype, c.latent.at(token), page, row);
    c.parts.write(Role::kRope, c.rope.dtype, c.rope.at(token), page, row);
  }
}

__global__ void __launch_bounds__(kThreads, 4)
    read_parts_kernel(const __grid_constant__ PartCopy c) {
  const Index token = grid_warp();
  if (token >= c.tokens) return;
  const Index slot = c.slots.index(token);
  if (slot < 0 || slot >= c.cache.slots) return fill_missing(c, token, slot);
  const auto read = [&](Role role, const Strided& target, Index bytes) {
    for (int i = lane_id(); i < bytes / value_size(target.dtype); i += kWarp) {
      const float value =
          c.parts.channel(role, i).of(slot / c.cache.page_size, slot % c.cache.page_size);
      store_value(target.dtype, target.at(token), i, value);
    }
  };
  read(Role::kLatent, c.latent, c.latent_bytes);
  read(Role::kRope, c.rope, c.rope_bytes);
}

/// A thread takes a token, and checks one offset.
struct SlotSearch {
  Strided positions;
  Strided block_table;
  Sequences sequences;
  Strided out;
  Index columns;
  Index page_size;
  std::int32_t* error_word;
};

LATENTA_DEVICE Index slot_of(const SlotSearch& s, Index token) {
  const Index position = s.positions.index(token);
  const Index sequence = s.sequences.of(token);
  if (position < 0 || sequence < 0) return -1;
  if (position / s.page_size >= s.columns) {
    report(s.error_word, BadIndex::kSlotsOfPosition);
    return -1;
  }
  const Index page = s.block_table.index(sequence, position / s.page_size);
  if (page < 0 || page >= std::numeric_limits<Index>::max() / s.page_size) {
    report(s.error_word, BadIndex::kSlotsOfPage);
    return -1;
  }
  return page * s.page_size + position % s.page_size;
}

__global__ void __launch_bounds__(kThreads, kLightResident<kThreads>)
    slots_of_kernel(const __grid_constant__ SlotSearch s) {
  const Index i = grid_thread();
  if (s.sequences.is_bad(i)) report(s.error_word, BadIndex::kSlotsOfOffsets);
  if (i < s.sequences.tokens) *reinterpret_cast<Index*>(s.out.at(i)) = slot_of(s, i);
}

template <typename Args, typename Fast, typename General>
void copy_rows(const Args& args, const Launch& launch, Fast fast, General general,
               bool through_float16 = false) {
  const Gpu gpu(launch);
  const Cache cache(args.cache);
  const RowCopy copy(args, cache, gpu);
  if (cache.reader == Reader::kParts || args.latent.dtype != cache.format.dtype)
    return gpu.run(general, copy.grid(), PartCopy{copy, RowParts(cache, through_float16)});
  gpu.run(fast, copy.grid(), copy);
}

void write_rows(const WriteCacheArgs& args, const Launch& launch) {
  copy_rows(args, launch, write_cache_kernel, write_parts_kernel);
}

void read_rows(const ReadCacheArgs& args, const Launch& launch) {
  copy_rows(args, launch, read_cache_kernel, read_parts_kernel);
}

void find_slots(const SlotsOfArgs& args, const Launch& launch) {
  const Gpu gpu(launch);
  const SlotSearch search{
      .positions = Strided(args.positions),
      .block_table = Strided(args.block_table),
      .sequences = {Strided(args.cu_seqlens), args.block_table.shape[0], args.positions.shape[0]},
      .out = Strided(args.out),

      .columns = args.block_table.shape[1],
      .page_size = args.page_size,
      .error_word = gpu.error_word()};
  gpu.run(
      slots_of_kernel,
      {ceil_div(std::max(search.sequences.tokens, search.sequences.count + 1), kThreads), kThreads},
      search);
}

}  // namespace

void write_parts(const WriteCacheArgs& args, const Launch& launch, bool through_float16) {
  copy_rows(args, launch, write_cache_kernel, write_parts_kernel, through_float16);
}

constinit const Kernel<WriteCacheArgs> kWriteCache{write_rows};
constinit const Kernel<ReadCacheArgs> kReadCache{read_rows};
constinit const Kernel<SlotsOfArgs> kSlotsOf{find_slots};

}  // namespace latenta::cuda
