// A block takes a row. It finds the k-th highest rank by counting, and each warp then writes out
// the chosen places of one stretch.
#include "core/ranks.hpp"
#include "cuda/gpu.hpp"
#include "cuda/load/bytes.cuh"
#include "cuda/ops/kernels.hpp"

namespace latenta::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarp;
constexpr int kLaneBins = kRankBins / kWarp;

struct TopK {
  Strided scores;
  Strided lengths;
  Strided out;
  int columns;
  int k;
  std::int32_t* error_word;
};

struct Tally {
  int above;
  int equal;
};

struct Shared {
  unsigned bins[kRankPasses][kWarp][kLaneBins + 1];
  Tally tallies[kWarps];
};

/// Every warp does this for itself. Each lane has a run of the bins.
LATENTA_DEVICE void take_bin(const unsigned (&bins)[kWarp][kLaneBins + 1], int pass,
                             RankSearch& search) {
  int own = 0;
  for (int i = 0; i < kLaneBins; ++i) own += static_cast<int>(bins[lane_id()][i]);
  int from_here = own;
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int later = shuffle(from_here, lesser(lane_id() + distance, kWarp - 1));
    if (lane_id() + distance < kWarp) from_here += later;
  }
  const int lane = count_lanes(from_here >= search.wanted) - 1;
  int above = shuffle(from_here - own, lane);
  int bin = kLaneBins - 1;
  while (above + static_cast<int>(bins[lane][bin]) < search.wanted)
    above += static_cast<int>(bins[lane][bin--]);
  search.take(pass, lane * kLaneBins + bin, above);
}

LATENTA_DEVICE void select(const TopK& p, const std::byte* row, int length, std::byte* out) {
  Shared& shared = *shared_at<Shared>(0);
  const auto rank_at = [&](int i) { return rank_of(bits_of(load_value(p.scores.dtype, row, i))); };
  for (int i = thread_id(); i < int{sizeof shared.bins / 4}; i += kThreads)
    shared_at<unsigned>(0)[i] = 0;
  sync_block();
  RankSearch search{p.k};
  for (int pass = 0; pass < kRankPasses; ++pass) {
#pragma unroll 4
    for (int i = thread_id(); i < length; i += kThreads) {
      const std::uint32_t rank = rank_at(i);
      const unsigned bin = search.bin_of(rank, pass);
      if (search.counts(rank, pass))
        fetch_and_increment(&shared.bins[pass][bin / kLaneBins][bin % kLaneBins]);
    }
    sync_block();
    take_bin(shared.bins[pass], pass, search);
  }

  const int stretch = parts_of(length, kThreads) * kWarp;
  const int first = warp_id() * stretch;
  const int end = lesser(first + stretch, length);
  Tally own{};
#pragma unroll 4
  for (int i = first + lane_id(); i < end; i += kWarp) {
    own.above += rank_at(i) > search.found ? 1 : 0;
    own.equal += rank_at(i) == search.found ? 1 : 0;
  }
  own = {sum_of_lanes(own.above), sum_of_lanes(own.equal)};
  if (lane_id() == 0) shared.tallies[warp_id()] = own;
  sync_block();
  const Tally other = lane_id() < warp_id() ? shared.tallies[lane_id()] : Tally{};
  Tally before{sum_of_lanes(other.above), sum_of_lanes(other.equal)};
  for (int start = first; start < end; start += kWarp) {
    const int i = start + lane_id();
    const std::uint32_t rank = i < end ? rank_at(i) : 0;  // No score has that rank.
    const unsigned above = lanes_where(rank > search.found);
    const unsigned equal = lanes_where(rank == search.found);
    const unsigned earlier = (1U << lane_id()) - 1;
    const int ties = before.equal + count_bits(equal & earlier);
    if (rank > search.found || (rank == search.found && ties < search.wanted)) {
      const int place = before.above + count_bits(above & earlier) + lesser(ties, search.wanted);
      *reinterpret_cast<std::int32_t*>(out + place * p.out.strides[1]) = i;
    }
    before = {before.above + count_bits(above), before.equal + count_bits(equal)};
  }
}

__global__ void __launch_bounds__(kThreads, kLightResident<kThreads>)
    topk_kernel(const __grid_constant__ TopK p) {
  const Index token = blockIdx.x;
  Index length = p.lengths.index(token);
  if (length < 0 || length > p.columns) {
    report(p.error_word, BadIndex::kTopkLength);
    length = 0;
  }
  if (length > p.k) return select(p, p.scores.at(token), static_cast<int>(length), p.out.at(token));
  for (int i = thread_id(); i < p.k; i += kThreads)
    *reinterpret_cast<std::int32_t*>(p.out.at(token, i)) = i < length ? i : -1;
}

void run(const TopkIndicesArgs& args, const Launch& launch) {
  if (args.out.size() == 0) return;
  const Gpu gpu(launch);
  gpu.run(topk_kernel, {args.out.shape[0], kThreads, sizeof(Shared)},
          TopK{Strided(args.scores), Strided(args.lengths), Strided(args.out),
               static_cast<int>(args.scores.shape[1]), static_cast<int>(args.out.shape[1]),
               gpu.error_word()});
}

}  // namespace

constinit const Kernel<TopkIndicesArgs> kTopkIndices{run};

}  // namespace latenta::cuda
