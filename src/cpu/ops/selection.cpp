#include "cpu/ops/selection.hpp"

#include <algorithm>
#include <array>
#include <span>

#include "core/ranks.hpp"
#include "cpu/simd/vec.hpp"
#include "cpu/threads/parallel.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

constexpr Index kSamples = 2048;

/// A shared row is cut into at most so many stretches, of at least so many scores.
constexpr Index kMostStretches = 64;
constexpr Index kLeastStretch = 8192;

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

}  // namespace

Selection::Selection(Arena& arena, Index columns)
    : ranks_(arena.take<std::uint32_t>(columns)), places_(arena.take<std::int32_t>(columns)) {}

void Selection::select(const ScoreRow& row, const TensorView& out, Index token) const {
  const Index k = out.shape[1];
  const bool chooses = row.length > k && k > 0;
  finish(row, chooses ? collect(row, {0, row.length}, likely_floor(row, k)) : 0, out, token);
}

void Selection::select_together(const ScoreRow& row, const TensorView& out, Index token,
                                int threads) const {
  const Index k = out.shape[1];
  const Index stretches = std::min<Index>({row.length / kLeastStretch, kMostStretches, threads});
  if (threads_for(4 * static_cast<double>(row.length), threads) == 1 || k == 0 || row.length <= k)
    return select(row, out, token);
  const std::uint32_t floor = likely_floor(row, k);
  std::array<Index, kMostStretches> counts{};
  parallel_for(stretches, threads, [&](Index i, int /*thread*/) {
    counts[i] = collect(row, share_of(row.length, i, stretches), floor);
  });
  Index count = counts[0];
  for (Index i = 1; i < stretches; count += counts[i++]) {
    const Index first = share_of(row.length, i, stretches).begin;
    std::memmove(ranks_ + count, ranks_ + first, counts[i] * sizeof *ranks_);
    std::memmove(places_ + count, places_ + first, counts[i] * sizeof *places_);
  }
  finish(row, count, out, token);
}

std::uint32_t Selection::likely_floor(const ScoreRow& row, Index k) const {
  const Index wanted = 5 * k * kSamples / (4 * row.length) + 24;
  if (row.length < 4 * kSamples || wanted > kSamples / 2) return 0;
  with_dtype(row.dtype, [&]<DType kType>() {
    for (Index i = 0; i < kSamples; ++i)
      ranks_[i] = ranks_at<kType>(row.scores, i * (row.length - kLanes) / kSamples, kLanes)[0];
  });
  return search(ranks_, kSamples, wanted).found;
}

Index Selection::collect(const ScoreRow& row, Range stretch, std::uint32_t floor) const {
  const std::byte* scores = row.scores;
  std::uint32_t* const found_ranks = ranks_ + stretch.begin;
  std::int32_t* const found_places = places_ + stretch.begin;
  Index count = 0;
  with_dtype(row.dtype, [&]<DType kType>() {
    for (Index first = stretch.begin; first < stretch.end; first += kLanes) {
      const Bits ranks = ranks_at<kType>(scores, first, stretch.end - first);
      for (unsigned lanes = lanes_where(ranks >= floor); lanes != 0; lanes &= lanes - 1) {
        const int lane = std::countr_zero(lanes);
        if (first + lane >= stretch.end) break;
        found_ranks[count] = ranks[lane];
        found_places[count++] = static_cast<std::int32_t>(first + lane);
      }
    }
  });
  return count;
}

void Selection::finish(const ScoreRow& row, Index count, const TensorView& out, Index token) const {
  const Index k = out.shape[1];
  const bool chooses = row.length > k && k > 0;
  if (chooses) {
    if (count < k) count = collect(row, {0, row.length}, 0);
    auto [ties, least] = search(ranks_, count, k);
    for (Index i = 0, kept = 0; kept < k; ++i) {
      const std::uint32_t rank = ranks_[i];
      places_[kept] = places_[i];
      kept += rank > least ? 1 : 0;
      if (rank == least && ties-- > 0) ++kept;
    }
  }
  std::byte* target = out.at(token);
  const Index step = 4 * out.strides[1];
  const Index length = row.length;
  for (Index i = 0; i < k; ++i)
    write(target + i * step, chooses ? places_[i] : static_cast<std::int32_t>(i < length ? i : -1));
}

}  // namespace latenta::cpu::LATENTA_ISA
