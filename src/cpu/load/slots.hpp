// Finding rows of the cache, and sharing writes to them among threads.
#pragma once

#include <algorithm>

#include "cpu/load/strips.hpp"
#include "cpu/threads/parallel.hpp"
#include "latenta/cache.hpp"

namespace latenta::cpu::LATENTA_ISA {

struct CacheRow {
  std::byte* latent;
  std::byte* rope;
  std::byte* scale;  ///< Null in a plain cache
  Index gap;         ///< Between strips, in the NZ layout
};

inline Index groups_of(const LatentCache& cache) { return cache.scale ? cache.scale->shape[2] : 1; }

/// Of latents whose first scales lie at `rows`; none in a plain cache.
inline RowScales scales_of(const LatentCache& cache, const std::byte* const* rows) {
  if (!cache.scale) return {};
  return {rows, 4 * cache.scale->strides[2],
          std::max<Index>(cache.latent.shape[2] / groups_of(cache), 1)};
}

inline CacheRow row_at(const LatentCache& cache, Index slot) {
  const Index page = slot / cache.latent.shape[1];
  const Index row = slot % cache.latent.shape[1];
  const auto start = [&](const TensorView& part) {
    return cache.nz && part.size() > 0 ? part.at(page) + row * kStrip : part.at(page, row);
  };
  return {start(cache.latent), start(cache.rope),
          cache.scale ? cache.scale->at(page, row) : nullptr, strip_gap(cache.latent, cache.nz)};
}

/// Runs body(token, slot, thread) for each token whose slot is not negative. A slot belongs to one
/// thread, which takes its tokens in order, so a slot named twice ends whole, as the last wrote it.
template <typename Body>
void for_each_slot(const LatentCache& cache, const TensorView& slots, Range tokens, int threads,
                   const Body& body) {
  constexpr Index kNeighbours = 16;  // Keeps threads off each other's cache lines
  const Index owners = threads_for(
      static_cast<double>(tokens.size() * (cache.latent.shape[2] + cache.rope.shape[2]) * 4),
      threads);
  parallel_for(owners, threads, [&](Index owner, int thread) {
    for (Index token = tokens.begin; token < tokens.end; ++token) {
      const Index slot = index_at(slots, token);
      if (slot >= 0 && slot / kNeighbours % owners == owner) body(token, slot, thread);
    }
  });
}

/// The same, with the slot's row.
template <typename Body>
void for_each_cached(const LatentCache& cache, const TensorView& slots, Range tokens, int threads,
                     const Body& body) {
  for_each_slot(cache, slots, tokens, threads, [&](Index token, Index slot, int thread) {
    body(token, row_at(cache, slot), thread);
  });
}

}  // namespace latenta::cpu::LATENTA_ISA
