// The tile loader: rows of 16-bit values, from global memory through shared memory to fragments.
#pragma once

#include "cuda/hopper/layouts.hpp"
#include "cuda/load/bytes.cuh"
#include "cuda/load/codes.cuh"

namespace latenta::cuda {

/// Neighbouring lanes that copy one row, 128 bytes at a time.
inline constexpr int kRowLanes = 8;

/// `count` chunks of global memory that fill a tile's row from chunk `place` on; zeros follow.
/// `origin` and `end` count from this lane's first chunk, so that each copy's offset is the same in
/// all lanes. `between` is the gap between strips, in the NZ layout.
struct Run {
  LATENTA_DEVICE Run(const std::byte* source, int place, int count, Index between = 0)
      : origin(source + distance(lane_id() % kRowLanes - place, between)),
        gap(between),
        end(count > 0 ? place + count - lane_id() % kRowLanes : 0) {}

  LATENTA_DEVICE static Index distance(int chunks, Index gap) {
    static_assert(kStrip == Index{2} * kChunk);
    return Index{chunks} * kChunk + (chunks >> 1) * gap;
  }

  const std::byte* origin;
  Index gap;
  int end;
};

/// Rows of kWidth values. Chunk c of row r lies in the place of chunk c ^ (r % 8), so that both a
/// row's chunks and a matrix's rows fall in different banks. With kInAtoms, it is laid out for
/// `wgmma`, and is not read with `ldmatrix`.
template <int kWidth, bool kInAtoms = false>
struct SharedTile {
  static_assert(kWidth % (kRowLanes * kChunkValues) == 0);
  static constexpr int kChunks = kWidth / kChunkValues;
  static constexpr int kPitch = kChunks * kChunk;

  LATENTA_DEVICE static int offset(int row, int chunk) {
    if constexpr (kInAtoms) return offset_in_atoms(kPitch, row, chunk);
    return row * kPitch + (chunk ^ (row & 7)) * kChunk;
  }

  /// offset(row + rows, chunk + chunks) from offset(row, chunk), in a form that leaves the compiler
  /// constants to fold. `rows` is a multiple of 8, and `chunks` shares no bit with `chunk`.
  LATENTA_DEVICE static int moved(int from, int rows, int chunks) {
    return (from ^ (chunks & 7) * kChunk) + rows * kPitch + (chunks & ~7) * kChunk;
  }

  /// A lane's offset for 16 x 16 values, as the matrices upper left, lower left, upper right and
  /// lower right. That is `mma`'s a; or, transposed, two of its b from a tile whose rows are
  /// summed.
  LATENTA_DEVICE static int down_then_across(int row, int chunk) {
    return offset(row + lane_id() % 16, chunk + lane_id() / 16);
  }

  /// As upper left, upper right, lower left and lower right: two b, summed along the tile's rows.
  LATENTA_DEVICE static int across_then_down(int row, int chunk) {
    return offset(row + lane_id() % 8 + lane_id() / 16 * 8, chunk + lane_id() / 8 % 2);
  }

  /// Starts this thread's part in copying a row of the tile at `tile`. `run_of(chunk)` gives the
  /// Run for the chunk that is so many after this lane's first. The row starts at value kFirst.
  template <int kFirst = 0, typename RunOf>
  LATENTA_DEVICE static void copy_row(int tile, int row, const RunOf& run_of) {
    const int target = tile + offset(row, lane_id() % kRowLanes);
#pragma unroll
    for (int chunk = kFirst / kChunkValues; chunk < kChunks; chunk += kRowLanes) {
      const Run run = run_of(chunk);
      copy_async(target + offset(0, chunk), run.origin + Run::distance(chunk, run.gap),
                 chunk < run.end);
    }
  }

  LATENTA_DEVICE static void copy_row(int tile, int row, const Run& run) {
    copy_row(tile, row, [&](int /*chunk*/) { return run; });
  }

  /// As `copy_row`, for up to kValues of 8 bits. Each chunk lands on one of the two that it will
  /// widen to, so only its own thread has to wait for it.
  template <int kValues>
  LATENTA_DEVICE static void copy_bytes(int tile, int row, const std::byte* source, int count,
                                        Index gap = 0) {
    const int own = lane_id() % kRowLanes;
    source += Run::distance(own, gap);
    for_own_bytes<kValues>(tile, row, [&](int first, int landing) {
      copy_async(landing, source + Run::distance(first / kChunk - own, gap), first < count);
    });
  }

  /// Widens what this thread's `copy_bytes` brought. `factor_of(first)` multiplies 16 values.
  template <DType kType, int kValues, typename FactorOf>
  LATENTA_DEVICE static void widen_bytes(DType dtype, int tile, int row,
                                         const FactorOf& factor_of) {
    for_own_bytes<kValues>(tile, row, [&](int first, int landing) {
      const Words bytes = *shared_at<Words>(landing);
      const float factor = factor_of(first);
#pragma unroll
      for (int other = 0; other < 2; ++other) {
        const bool later = lands_later() != (other == 1);
        *shared_at<Words>(landing ^ other * kChunk) = widen_eight<kType>(
            dtype, later ? bytes.at[2] : bytes.at[0], later ? bytes.at[3] : bytes.at[1], factor);
      }
    });
  }

  /// Does the same without a factor, and faster.
  template <DType kType, DType kStorage, int kValues>
  LATENTA_DEVICE static void widen_codes(int tile, int row) {
    for_own_bytes<kValues>(tile, row, [&](int /*first*/, int landing) {
      widen_run<kType, kStorage>(landing, [](std::uint32_t pair) { return pair; });
    });
  }

  /// Returns the place for the codes of a row's `run`th 16 values. The other chunk of those values,
  /// at `landing ^ kChunk`, is free until they are widened.
  LATENTA_DEVICE static int landing(int row, int run) {
    return offset(row, 2 * run + (lands_later() ? 1 : 0));
  }

  /// Widens the codes at `landing`, and stores `scaled(pair)` for each pair of values.
  template <DType kType, DType kStorage, typename Scaled>
  LATENTA_DEVICE static void widen_run(int landing, const Scaled& scaled) {
    const CodeRun<kType, kStorage> codes(*shared_at<Words>(landing));
#pragma unroll
    for (int other = 0; other < 2; ++other) {
      Words values = codes.eight(lands_later() != (other == 1));
#pragma unroll
      for (std::uint32_t& pair : values.at) pair = scaled(pair);
      *shared_at<Words>(landing ^ other * kChunk) = values;
    }
  }

  LATENTA_DEVICE static void fill_row_with_nan(int tile, int row) {
    for (int chunk = lane_id() % kRowLanes; chunk < kChunks; chunk += kRowLanes) {
      *shared_at<Words>(tile + offset(row, chunk)) = {{~0U, ~0U, ~0U, ~0U}};
    }
  }

 private:
  /// Half of a row's lanes take the later of their two chunks first, which spreads the banks.
  LATENTA_DEVICE static bool lands_later() { return lane_id() % kRowLanes >= kRowLanes / 2; }

  template <int kValues, typename Body>
  LATENTA_DEVICE static void for_own_bytes(int tile, int row, const Body& body) {
#pragma unroll
    for (int skipped = 0; skipped < kValues; skipped += kRowLanes * kChunk) {
      const int first = skipped + lane_id() % kRowLanes * kChunk;
      if (first < kValues) body(first, tile + landing(row, first / kCodeRun));
    }
  }
};

/// The rows of a tile that each thread of a block helps to copy.
template <int kRows, int kThreads>
struct RowsOfThread {
  static_assert(kRows * kRowLanes % kThreads == 0);
  static constexpr int kCount = kRows * kRowLanes / kThreads;
  LATENTA_DEVICE static int row(int i) {
    return thread_id() / kRowLanes + i * (kThreads / kRowLanes);
  }
};

/// sums [16, 16] += a . b, for a fragment that holds two b.
template <DType kType>
LATENTA_DEVICE void mma_pair(float (&sums)[2][4], const Fragment& a, const Fragment& b) {
  mma<kType>(sums[0], a, b.pairs[0], b.pairs[1]);
  mma<kType>(sums[1], a, b.pairs[2], b.pairs[3]);
}

}  // namespace latenta::cuda
