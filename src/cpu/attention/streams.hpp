// Decode of grouped-query attention, where a few query rows share each key. It is bound by memory.
//
// So these kernels read the cache where it is stored, in the order in which it is stored. A tile's
// keys are cut into kStreams runs, which advance together, row by row, through all of a task's key
// heads. Each is prefetched a short way ahead, straight into L1.
#pragma once

#include <algorithm>

#include "cpu/attention/block.hpp"
#include "cpu/attention/online_softmax.hpp"

namespace latenta::cpu::LATENTA_ISA {

inline constexpr Index kMostStreamedRows = std::min(8, kLanes);

/// Says whether these kernels take a block of so many rows for each key head.
bool reads_in_streams(const BlockShape& shape, Index rows);

/// The stored rows of a tile's keys or values, each at the task's first head.
struct StreamedRows {
  const std::byte* const* rows = nullptr;
  Index count = 0;
};

/// Lays out the queries of a band, times `power`.
void load_streamed_queries(const Block& block, const Band& band, float power);

/// Fills the scores of every head's band. `next` is prefetched towards the end.
void score_streams(const Block& block, StreamedRows keys, StreamedRows next);

/// Does for every head's band what an Accumulator does.
void accumulate_streams(const Block& block, StreamedRows values, StreamedRows next,
                        const State& state, bool first);

}  // namespace latenta::cpu::LATENTA_ISA
