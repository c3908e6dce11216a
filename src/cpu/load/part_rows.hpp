// Rows of a cache in any format, to values and back, part by part.
#pragma once

#include <limits>
#include <span>

#include "cpu/load/prefetch.hpp"
#include "cpu/load/slots.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// Rows of a value dtype, `pitch` bytes apart.
struct ValueRows {
  DType dtype;
  std::byte* latent;
  std::byte* rope;
  Index pitch = 0;
};

/// Some channels of a row, such as one head's. In a float4 part they start at an even channel.
struct Channels {
  Range latent{0, std::numeric_limits<Index>::max()};
  Range rope{0, std::numeric_limits<Index>::max()};
};

/// This is the general reader. It stores `channels` from the start of each row of `target`.
void read_parts(const Cache& cache, std::span<const PageRow> rows, const ValueRows& target,
                const Channels& channels = {});

void prefetch_parts(const Cache& cache, std::span<const PageRow> rows, PrefetchList& list,
                    const Channels& channels = {});

/// `through_float16` rounds values to float16 before they become int8.
void write_row(const ValueRows& source, const Cache& cache, PageRow row,
               bool through_float16 = false);

}  // namespace latenta::cpu::LATENTA_ISA
