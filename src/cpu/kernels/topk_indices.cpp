// A sample of a row gives a rank that somewhat more than k of its scores should reach. One pass
// collects those, and the exact search looks at them alone. If they are too few, it looks at all.
#include <algorithm>
#include <array>
#include <span>

#include "core/arena.hpp"
#include "core/ranks.hpp"
#include "cpu/kernels/kernels.hpp"
#include "cpu/parallel.hpp"
#include "cpu/simd/vec.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

constexpr Index kSamples = 2048;

struct Candidates {
  Candidates(Arena& arena, Index columns)
      : ranks(arena.take<std::uint32_t>(columns)), places(arena.take<std::int32_t>(columns)) {}

  std::uint32_t* ranks;
  std::int32_t* places;
};

RankSearch search(const std::uint32_t* ranks, Index count, Index k) {
  RankSearch state{static_cast<int>(k)};
  for (int pass = 0; pass < kRankPasses; ++pass) {
    std::array<int, kRankBins> bins{};
    for (const std::uint32_t rank : std::span(ranks, count)) {
      if (state.counts(rank, pass)) ++bins[state.bin_of(rank, pass)];
    }
    int above = 0;
    unsigned bin = kRankBins - 1;
    while (above + bins[bin] < state.wanted) above += bins[bin--];
    state.take(pass, bin, above);
  }
  return state;
}

template <DType kType>
Bits ranks_at(const std::byte* row, Index first, Index count) {
  return rank_of(bits_of(load_values<kType>(row + first * size_of(kType), count)));
}

template <DType kType>
std::uint32_t likely_floor(const std::byte* row, Index length, Index k, std::uint32_t* samples) {
  const Index wanted = 5 * k * kSamples / (4 * length) + 24;
  if (length < 4 * kSamples || wanted > kSamples / 2) return 0;
  for (Index i = 0; i < kSamples; ++i)
    samples[i] = ranks_at<kType>(row, i * (length - kLanes) / kSamples, kLanes)[0];
  return search(samples, kSamples, wanted).found;
}

template <DType kType>
Index collect(const std::byte* row, Index length, std::uint32_t floor, Candidates into) {
  Index count = 0;
  for (Index first = 0; first < length; first += kLanes) {
    const Bits ranks = ranks_at<kType>(row, first, length - first);
    for (unsigned lanes = lanes_where(ranks >= floor); lanes != 0; lanes &= lanes - 1) {
      const int lane = std::countr_zero(lanes);
      if (first + lane >= length) break;
      into.ranks[count] = ranks[lane];
      into.places[count++] = static_cast<std::int32_t>(first + lane);
    }
  }
  return count;
}

/// Leaves the k places at the front of the candidates.
template <DType kType>
void select(const std::byte* row, Index length, Index k, Candidates candidates) {
  Index count = collect<kType>(row, length, likely_floor<kType>(row, length, k, candidates.ranks),
                               candidates);
  if (count < k) count = collect<kType>(row, length, 0, candidates);
  auto [ties, least] = search(candidates.ranks, count, k);
  for (Index i = 0, kept = 0; kept < k; ++i) {
    const std::uint32_t rank = candidates.ranks[i];
    candidates.places[kept] = candidates.places[i];
    kept += rank > least ? 1 : 0;
    if (rank == least && ties-- > 0) ++kept;
  }
}

using TopkScratch = Repeated<Candidates, Index>;

int threads_of(const TopkIndicesArgs& args, const Launch& launch) {
  return args.scores.shape[0] > 1
             ? threads_for(static_cast<double>(4 * args.scores.size()), launch.threads)
             : 1;
}

void run(const TopkIndicesArgs& args, const Launch& launch) {
  Arena arena(launch.workspace);
  const int threads = threads_of(args, launch);
  const TopkScratch scratch(arena, threads, args.scores.shape[1]);
  const Index k = args.out.shape[1];
  if (k == 0) return;
  parallel_for(args.scores.shape[0], threads, [&](Index token, int thread) {
    const Index length = index_at(args.lengths, token);
    const Candidates candidates = scratch[thread];
    if (length > k) {
      with_dtype(args.scores.dtype, [&]<DType kType>() {
        select<kType>(args.scores.at(token), length, k, candidates);
      });
    }
    std::byte* target = args.out.at(token);
    const Index step = 4 * args.out.strides[1];
    for (Index i = 0; i < k; ++i) {
      write(target + i * step,
            length > k ? candidates.places[i] : static_cast<std::int32_t>(i < length ? i : -1));
    }
  });
}

std::size_t scratch_size(const TopkIndicesArgs& args, const Launch& launch) {
  Arena arena;
  const TopkScratch scratch(arena, threads_of(args, launch), args.scores.shape[1]);
  return arena.workspace_size();
}

}  // namespace

constinit const Kernel<TopkIndicesArgs> kTopkIndices{run, scratch_size};

}  // namespace latenta::cpu::LATENTA_ISA
