#include <algorithm>
#include <array>

#include "cpu/load/part_rows.hpp"
#include "cpu/load/rows.hpp"
#include "cpu/load/scaled.hpp"
#include "cpu/load/slots.hpp"
#include "cpu/ops/kernels.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

Index row_bytes(const TensorView& rows) { return rows.shape[1] * size_of(rows.dtype); }

template <typename Args>
ValueRows values_of(const Args& args, Index token) {
  return {args.latent.dtype, args.latent.at(token), args.rope.at(token)};
}

void write_rows(const WriteCacheArgs& args, const Launch& launch) {
  const Cache cache(args.cache);
  for_each_cached(cache, args.slots, {0, args.slots.shape[0]}, launch.threads,
                  [&](Index token, PageRow row, int /*thread*/) {
                    write_row(values_of(args, token), cache, row);
                  });
}

void dequantise_latent(const Cache& cache, PageRow row, DType dtype, std::byte* target) {
  constexpr Index kStep = 512;
  alignas(kCacheLine) std::array<float, kStep> values;
  std::array<std::byte, kStep> plain;
  Prefetcher nothing;
  const Part& part = cache.latent();
  const std::byte* first_scale = part.scales.at(row.page, row.row);
  RowScales scales = scales_of(cache, &first_scale);
  for (Index first = 0; first < part.width; first += kStep) {
    const Index width = std::min(kStep, part.width - first);
    const std::byte* codes = part.codes.at(row.page, row.row) + part.code_offset(first);
    if (part.codes.gap > 0) {
      copy_strips(plain.data(), 0, codes, part.codes.gap, width);
      codes = plain.data();
    }
    scales.offset = first;
    widen_rows({part.storage, &codes, 1, 0, width, scales}, values.data(), 0, nothing);
    store_row(values.data(), width, 1, dtype, target + first * size_of(dtype));
  }
}

void read_row(const Cache& cache, PageRow row, const ValueRows& target) {
  if (cache.reader == Reader::kParts || target.dtype != cache.format.dtype)
    return read_parts(cache, std::array{row}, target);
  const auto copy = [&](const Part& part, std::byte* values) {
    copy_strips(values, 0, part.codes.at(row.page, row.row), part.codes.gap,
                bytes_of(part.storage, part.width));
  };
  if (cache.reader == Reader::kScaledCodes) {
    dequantise_latent(cache, row, target.dtype, target.latent);
  } else {
    copy(cache.latent(), target.latent);
  }
  copy(cache.rope(), target.rope);
}

void read_rows(const ReadCacheArgs& args, const Launch& launch) {
  const Cache cache(args.cache);
  const Index tokens = args.slots.shape[0];
  const int threads =
      threads_for(static_cast<double>(tokens * row_bytes(args.latent)), launch.threads);
  parallel_for(tokens, threads, [&](Index token, int /*thread*/) {
    const Index slot = index_at(args.slots, token);
    if (slot >= 0) return read_row(cache, row_at(cache, slot), values_of(args, token));
    std::fill_n(args.latent.at(token), row_bytes(args.latent), std::byte{0});
    std::fill_n(args.rope.at(token), row_bytes(args.rope), std::byte{0});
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
