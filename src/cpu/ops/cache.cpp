#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/load/part_rows.hpp"
#include "cpu/load/quantise.hpp"
#include "cpu/load/rows.hpp"
#include "cpu/load/scaled.hpp"
#include "cpu/load/slots.hpp"
#include "cpu/ops/kernels.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

Index row_bytes(const TensorView& rows) { return rows.shape[1] * size_of(rows.dtype); }

/// A null source gives zeros.
void read_row(std::byte* target, const std::byte* source, Index gap, Index bytes) {
  if (source != nullptr) return copy_strips(target, 0, source, gap, bytes);
  if (bytes > 0) std::memset(target, 0, bytes);
}

PageRow place_of(const LatentCache& cache, Index slot) {
  return {slot / cache.latent.shape[1], slot % cache.latent.shape[1]};
}

template <typename Args>
ValueRows values_of(const Args& args, Index token) {
  return {args.latent.dtype, args.latent.at(token), args.rope.at(token)};
}

void write_rows(const WriteCacheArgs& args, const Launch& launch) {
  if (!args.cache.parts.empty()) {
    return for_each_slot(args.cache, args.slots, {0, args.slots.shape[0]}, launch.threads,
                         [&](Index token, Index slot, int /*thread*/) {
                           write_parts(values_of(args, token), args.cache,
                                       place_of(args.cache, slot));
                         });
  }
  for_each_cached(args.cache, args.slots, {0, args.slots.shape[0]}, launch.threads,
                  [&](Index token, CacheRow row, int /*thread*/) {
                    if (args.cache.scale) {
                      quantise_latent(args.latent.dtype, args.latent.at(token), args.cache, row);
                    } else {
                      copy_strips(row.latent, row.gap, args.latent.at(token), 0,
                                  row_bytes(args.latent));
                    }
                    copy_strips(row.rope, row.gap, args.rope.at(token), 0, row_bytes(args.rope));
                  });
}

void dequantise_latent(const LatentCache& cache, CacheRow row, DType dtype, std::byte* target) {
  constexpr Index kStep = 512;
  alignas(kCacheLine) std::array<float, kStep> values;
  std::array<std::byte, kStep> plain;
  Prefetcher nothing;
  for (Index first = 0; first < cache.latent.shape[2]; first += kStep) {
    const Index width = std::min(kStep, cache.latent.shape[2] - first);
    const std::byte* codes = row.latent + across_strips(first, row.gap);
    if (row.gap > 0) {
      copy_strips(plain.data(), 0, codes, row.gap, width);
      codes = plain.data();
    }
    RowScales scales = scales_of(cache, &row.scale);
    scales.offset = first;
    widen_rows({cache.latent.dtype, &codes, 1, 0, width, scales}, values.data(), 0, nothing);
    store_row(values.data(), width, 1, dtype, target + first * size_of(dtype));
  }
}

void read_rows(const ReadCacheArgs& args, const Launch& launch) {
  const Index tokens = args.slots.shape[0];
  const int threads =
      threads_for(static_cast<double>(tokens * row_bytes(args.latent)), launch.threads);
  parallel_for(tokens, threads, [&](Index token, int /*thread*/) {
    const Index slot = index_at(args.slots, token);
    if (slot >= 0 && !args.cache.parts.empty())
      return read_parts(args.cache, std::array{place_of(args.cache, slot)}, values_of(args, token));
    const CacheRow row = slot < 0 ? CacheRow{} : row_at(args.cache, slot);
    if (row.scale != nullptr) {
      dequantise_latent(args.cache, row, args.latent.dtype, args.latent.at(token));
    } else {
      read_row(args.latent.at(token), row.latent, row.gap, row_bytes(args.latent));
    }
    read_row(args.rope.at(token), row.rope, row.gap, row_bytes(args.rope));
  });
}

void find_slots(const SlotsOfArgs& args, const Launch& /*launch*/) {
  for (Index b = 0; b < args.block_table.shape[0]; ++b) {
    const Range tokens = tokens_of(args.cu_seqlens, b);
    for (Index token = tokens.begin; token < tokens.end; ++token) {
      const Index position = index_at(args.positions, token);
      Index slot = -1;
      if (position >= 0) {
        const Index page = index_at(args.block_table, b, position / args.page_size);
        slot = page * args.page_size + position % args.page_size;
      }
      write(args.out.at(token), slot);
    }
  }
}

}  // namespace

constinit const Kernel<WriteCacheArgs> kWriteCache{write_rows};
constinit const Kernel<ReadCacheArgs> kReadCache{read_rows};
constinit const Kernel<SlotsOfArgs> kSlotsOf{find_slots};

}  // namespace latenta::cpu::LATENTA_ISA
