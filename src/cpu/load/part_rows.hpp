// Rows of a cache that is made of parts, to values and back.
#pragma once

#include <span>

#include "cpu/load/prefetch.hpp"
#include "format/row_parts.hpp"

namespace latenta::cpu::LATENTA_ISA {

struct PageRow {
  Index page;
  Index row;
};

/// Rows of a value dtype, `pitch` bytes apart.
struct ValueRows {
  DType dtype;
  std::byte* latent;
  std::byte* rope;
  Index pitch = 0;
};

/// The narrowest dtype that the kernels multiply, and that holds each of the cache's values.
DType exact_dtype_of(const LatentCache& cache);

void read_parts(const LatentCache& cache, std::span<const PageRow> rows, const ValueRows& target);

void write_parts(const ValueRows& source, const LatentCache& cache, PageRow row);

void prefetch_parts(const LatentCache& cache, std::span<const PageRow> rows, PrefetchList& list);

}  // namespace latenta::cpu::LATENTA_ISA
