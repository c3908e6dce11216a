// Finding rows of the cache, and sharing writes to them among threads.
#pragma once

#include <algorithm>

#include "cpu/load/strips.hpp"
#include "cpu/threads/parallel.hpp"
#include "format/cache.hpp"

namespace latenta::cpu::LATENTA_ISA {

struct PageRow {
  Index page;
  Index row;
};

inline PageRow row_at(const Cache& cache, Index slot) {
  return {slot / cache.page_size, slot % cache.page_size};
}

/// Calls `body(page, row, j)` for key j of `keys`, which are a sequence's.
template <typename Body>
void for_each_paged(const TensorView table, Index page_size, Index sequence, Range keys,
                    const Body& body) {
  Index row = keys.begin % page_size;
  for (Index column = keys.begin / page_size, j = 0; j < keys.size(); ++column, row = 0) {
    const Index page = index_at(table, sequence, column);
    for (; row < page_size && j < keys.size(); ++row, ++j) body(page, row, j);
  }
}

/// Describes the scales of scaled codes, whose first scales are stored at `rows`.
inline RowScales scales_of(const Cache& cache, const std::byte* const* rows) {
  if (cache.reader != Reader::kScaledCodes) return {};
  const Part& latent = cache.latent();
  return {rows, latent.scale_step, std::max<Index>(latent.width / latent.groups, 1)};
}

/// Runs body(token, row, thread) for each token whose slot is not negative. A slot belongs to one
/// thread, which takes its tokens in order, so a slot named twice ends whole, as the last wrote it.
template <typename Body>
void for_each_cached(const Cache& cache, const TensorView& slots, Range tokens, int threads,
                     const Body& body) {
  constexpr Index kNeighbours = 16;  // This keeps threads off each other's cache lines.
  const Index owners = threads_for(
      static_cast<double>(tokens.size() * (cache.latent_dim + cache.rope_dim) * 4), threads);
  parallel_for(owners, threads, [&](Index owner, int thread) {
    for (Index token = tokens.begin; token < tokens.end; ++token) {
      const Index slot = index_at(slots, token);
      if (slot >= 0 && slot / kNeighbours % owners == owner)
        body(token, row_at(cache, slot), thread);
    }
  });
}

}  // namespace latenta::cpu::LATENTA_ISA
