// In each of these kernels, a thread makes one element of the result.
#include <algorithm>

#include "cuda/gpu.hpp"
#include "cuda/load/sequences.cuh"
#include "cuda/ops/kernels.hpp"

namespace latenta::cuda {
namespace {

constexpr int kThreads = 256;

Grid grid_for(Index elements) { return {ceil_div(elements, kThreads), kThreads}; }

struct Placing {
  Sequences sequences;
  Strided seq_lens;
  Strided window_sizes;
  Strided angles;
  Strided places;
  Strided entries;
  PlaceRules rules;
  std::int32_t* error_word;
};

__global__ void __launch_bounds__(kThreads) places_kernel(const __grid_constant__ Placing p) {
  const Index i = grid_thread();
  if (p.sequences.is_bad(i)) report(p.error_word, BadIndex::kCompressedLength);
  if (i < p.sequences.count) store_index(p.entries, i, p.rules.entries_of(p.seq_lens.index(i)));
  if (i >= p.sequences.tokens) return;
  TokenPlace place;
  if (const Index b = p.sequences.of(i); b >= 0) {
    const Range tokens{p.sequences.offsets.index(b), p.sequences.offsets.index(b + 1)};
    const Index length = p.seq_lens.index(b);
    const Index size = p.window_sizes.present ? p.window_sizes.index(i) : p.rules.window;
    if (tokens.begin >= 0 && size >= 1 && size <= p.rules.window &&
        p.rules.fit(length, tokens.end - tokens.begin))
      place = p.rules.of(b, length, tokens.end - 1 - i, size);
  }
  if (place.sequence < 0) report(p.error_word, BadIndex::kCompressedLength);
  if (p.angles.present && place.closed >= 0) place.angle = p.angles.index(i);
  *reinterpret_cast<TokenPlace*>(p.places.at(i)) = place;
}

void token_places(const TokenPlacesArgs& args, const Launch& launch) {
  const Gpu gpu(launch);
  const Sequences sequences{Strided(args.offsets), args.seq_lens.shape[0], args.places.shape[0]};
  gpu.run(
      places_kernel, grid_for(std::max(sequences.count + 1, sequences.tokens)),
      Placing{sequences, Strided(args.seq_lens), Strided(args.window_sizes), Strided(args.angles),
              Strided(args.places), Strided(args.entries), args.rules, gpu.error_word()});
}

struct Listing {
  Strided sequences;
  Strided table;
  Paging paging;
  Strided first;
  Strided chosen;
  Strided ends;
  Strided out;
  Strided counts;
  Index tokens;
  Index width;
};

/// A token of no sequence gets slots past the end, which the operator that takes them reports.
__global__ void __launch_bounds__(kThreads) list_kernel(const __grid_constant__ Listing l) {
  const Index t = grid_thread() / l.width;
  const Index i = grid_thread() % l.width;
  if (t >= l.tokens) return;
  const Index sequence = l.sequences.index(t);
  const Index first = l.first.present ? l.first.index(t) : 0;
  const Index end = l.ends.present && sequence >= 0 ? l.ends.index(t) : first + l.width;
  const Index row = l.chosen.present ? l.chosen.index(t, i) : first + i;
  Index slot = sequence < 0 ? l.paging.slots() : -1;
  if (sequence >= 0 && row >= 0 && row < end)
    slot = l.paging.slot_of(row, [&](Index column) { return l.table.index(sequence, column); });
  *reinterpret_cast<Index*>(l.out.at(t, i)) = slot;
  if (l.counts.present && i == 0) store_index(l.counts, t, lesser(end - first, l.width));
}

void list_slots(const ListSlotsArgs& args, const Launch& launch) {
  Gpu(launch).run(
      list_kernel, grid_for(args.out.size()),
      Listing{Strided(args.sequences), Strided(args.table), args.paging, Strided(args.first),
              Strided(args.chosen), Strided(args.ends), Strided(args.out), Strided(args.counts),
              args.out.shape[0], args.out.shape[1]});
}

struct Pooling {
  Strided places;
  Strided offsets;
  Strided values;
  Strided gates;
  Strided bias;
  Strided state;
  Strided table;
  Paging paging;
  Strided out;
  Index tokens;
  Index rate;
  int width;
  bool overlap;
  std::int32_t* error_word;
};

/// The value and the gate that a group's token at `place` has for one channel.
LATENTA_DEVICE Floats<2> candidate(const Pooling& p, const TokenPlace& last, Index token,
                                   Index place, int channel) {
  const int i = channel + (p.overlap && place >= last.end - p.rate ? p.width : 0);
  const DType dtype = p.values.dtype;
  const float bias = p.bias.present ? load_value(p.bias.dtype, p.bias.at(place % p.rate), i) : 0;
  if (const Index own = token - last.place + place; own >= p.offsets.index(last.sequence)) {
    return {{load_value(dtype, p.values.at(own), i),
             p.gates.present ? load_value(dtype, p.gates.at(own), i) + bias : 0}};
  }
  const Index slot =
      p.paging.slot_of(place, [&](Index column) { return p.table.index(last.sequence, column); });
  if (slot == p.paging.slots()) {
    report(p.error_word, BadIndex::kCompressedState);
    return {{kNaN, 0}};
  }
  const std::byte* row = p.state.at(slot / p.paging.page_size, slot % p.paging.page_size);
  return {{load_value(dtype, row, i),
           load_value(dtype, row, (p.overlap ? 2 : 1) * p.width + i) + bias}};
}

__global__ void __launch_bounds__(kThreads, 2) pool_kernel(const __grid_constant__ Pooling p) {
  const Index token = grid_thread() / p.width;
  const auto channel = static_cast<int>(grid_thread() % p.width);
  if (token >= p.tokens) return;
  const TokenPlace last = *reinterpret_cast<const TokenPlace*>(p.places.at(token));
  const Index first =
      last.closed < 0 ? last.end : greater<Index>(last.end - (p.overlap ? 2 : 1) * p.rate, 0);
  float largest = -kInfinity;
  for (Index place = first; place < last.end; ++place)
    largest = fmaxf(largest, candidate(p, last, token, place, channel).at[1]);
  float sum = 0;
  float total = 0;
  for (Index place = first; place < last.end; ++place) {
    const Floats<2> each = candidate(p, last, token, place, channel);
    const float weight = expf(each.at[1] - largest);
    sum += weight;
    total = fmaf(weight, each.at[0], total);
  }
  p.out.number(token, channel) = last.closed < 0 ? 0 : total / sum;
}

void pool_groups(const PoolArgs& args, const Launch& launch) {
  const Gpu gpu(launch);
  const Paging paging(args.state_table.value_or(TensorView{}), args.state.value_or(TensorView{}),
                      true);
  gpu.run(pool_kernel, grid_for(args.out.size()),
          Pooling{Strided(args.places), Strided(args.offsets), Strided(args.values),
                  Strided(args.gates), Strided(args.bias), Strided(args.state),
                  Strided(args.state_table), paging, Strided(args.out), args.out.shape[0],
                  args.rate, static_cast<int>(args.out.shape[1]), args.overlap, gpu.error_word()});
}

struct Ranking {
  Strided scores;
  Strided visible;
  Strided out;
  Strided blocks;
  Index tokens;
  Index width;
  Index block_size;
};

__global__ void __launch_bounds__(kThreads) rank_kernel(const __grid_constant__ Ranking r) {
  const Index t = grid_thread() / r.width;
  const Index block = grid_thread() % r.width;
  if (t >= r.tokens) return;
  const Index blocks = lesser(ceil_div(r.visible.index(t), r.block_size), r.width);
  if (block == 0) store_index(r.blocks, t, blocks);
  float best = block + 1 == blocks ? kInfinity : -kInfinity;
  for (Index i = 0; block + 1 < blocks && i < r.block_size; ++i) {
    const float score = r.scores.number(t, block * r.block_size + i);
    if (score > best || !(score >= -kInfinity)) best = score;  // NaN stays NaN
  }
  r.out.number(t, block) = best;
}

void rank_blocks(const RankBlocksArgs& args, const Launch& launch) {
  Gpu(launch).run(
      rank_kernel, grid_for(args.out.size()),
      Ranking{Strided(args.scores), Strided(args.visible), Strided(args.out), Strided(args.blocks),
              args.out.shape[0], args.out.shape[1], args.block_size});
}

struct Keeping {
  Strided scores;
  Strided kept;
  Index tokens;
  Index width;
  Index count;
  Index block_size;
};

__global__ void __launch_bounds__(kThreads) keep_kernel(const __grid_constant__ Keeping k) {
  const Index t = grid_thread() / k.width;
  const Index i = grid_thread() % k.width;
  if (t < k.tokens &&
      !is_kept(i / k.block_size, k.count, [&](Index j) { return k.kept.index(t, j); }))
    k.scores.number(t, i) = -kInfinity;
}

void keep_blocks(const KeepBlocksArgs& args, const Launch& launch) {
  Gpu(launch).run(keep_kernel, grid_for(args.scores.size()),
                  Keeping{Strided(args.scores), Strided(args.kept), args.scores.shape[0],
                          args.scores.shape[1], args.kept.shape[1], args.block_size});
}

}  // namespace

constinit const Kernel<TokenPlacesArgs> kTokenPlaces{token_places};
constinit const Kernel<ListSlotsArgs> kListSlots{list_slots};
constinit const Kernel<PoolArgs> kPoolGroups{pool_groups};
constinit const Kernel<RankBlocksArgs> kRankBlocks{rank_blocks};
constinit const Kernel<KeepBlocksArgs> kKeepBlocks{keep_blocks};

}  // namespace latenta::cuda
