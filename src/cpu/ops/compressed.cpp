#include <algorithm>
#include <array>
#include <cmath>

#include "core/arena.hpp"
#include "cpu/load/rows.hpp"
#include "cpu/ops/kernels.hpp"
#include "cpu/threads/parallel.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

void token_places(const TokenPlacesArgs& args, const Launch& /*launch*/) {
  for (Index b = 0; b < args.seq_lens.shape[0]; ++b) {
    const Index length = index_at(args.seq_lens, b);
    const Range tokens = tokens_of(args.offsets, b);
    write(args.entries.at(b), args.rules.entries_of(length));
    for (Index t = tokens.begin; t < tokens.end; ++t) {
      const Index size = args.window_sizes ? index_at(*args.window_sizes, t) : args.rules.window;
      TokenPlace place = args.rules.of(b, length, tokens.end - 1 - t, size);
      if (args.angles && place.closed >= 0) place.angle = index_at(*args.angles, t);
      write(args.places.at(t), place);
    }
  }
}

void list_slots(const ListSlotsArgs& args, const Launch& launch) {
  const Index width = args.out.shape[1];
  const int threads = threads_for(static_cast<double>(16 * args.out.size()), launch.threads);
  parallel_for(args.out.shape[0], threads, [&](Index t, int /*thread*/) {
    const Index sequence = index_at(args.sequences, t);
    const auto page_at = [&](Index column) { return index_at(args.table, sequence, column); };
    const Index first = args.first ? index_at(*args.first, t) : 0;
    const Index end = args.ends ? index_at(*args.ends, t) : first + width;
    for (Index i = 0; i < width; ++i) {
      const Index row = args.chosen ? index_at(*args.chosen, t, i) : first + i;
      write(args.out.at(t, i), row >= 0 && row < end ? args.paging.slot_of(row, page_at) : -1);
    }
    if (args.counts) write(args.counts->at(t), std::min(end - first, width));
  });
}

/// Channels that are pooled at a time, on the stack.
constexpr Index kPooled = 256;

/// The tokens that one entry pools.
class Group {
 public:
  Group(const PoolArgs& args, Index token, const TokenPlace& last)
      : args_(args),
        sequence_(last.sequence),
        shift_(token - last.place),
        places_{std::max<Index>(last.end - (args.overlap ? 2 : 1) * args.rate, 0), last.end} {}

  void pool(Range channels, std::byte* target) const {
    alignas(kCacheLine) std::array<std::array<float, kPooled>, 5> rows;
    auto& [gates, values, largest, sum, total] = rows;
    largest.fill(kMinusInfinity);
    sum.fill(0);
    total.fill(0);
    for (Index place = places_.begin; place < places_.end; ++place) {
      load_token(place, channels, nullptr, gates.data());
      for (Index i = 0; i < channels.size(); i += kLanes)
        store(&largest[i], max(load(&gates[i]), load(&largest[i])));
    }
    for (Index place = places_.begin; place < places_.end; ++place) {
      load_token(place, channels, values.data(), gates.data());
      for (Index i = 0; i < channels.size(); i += kLanes) {
        const Vec weight = exp_nonpositive(load(&gates[i]) - load(&largest[i]));
        store(&sum[i], load(&sum[i]) + weight);
        store(&total[i], fma(weight, load(&values[i]), load(&total[i])));
      }
    }
    for (Index i = 0; i < channels.size(); i += kLanes)
      store_first(target + 4 * i, load(&total[i]) / load(&sum[i]), 4 * (channels.size() - i));
  }

 private:
  void load_token(Index place, Range channels, float* values, float* gates) const {
    const bool is_own = place >= places_.end - args_.rate;
    const Index first = channels.begin + (args_.overlap && is_own ? args_.out.shape[1] : 0);
    const auto [value_row, gate_row] = rows_of(place, first);
    const DType dtype = args_.values.dtype;
    if (values != nullptr) load_row(dtype, value_row, channels.size(), values);
    if (gate_row == nullptr) {
      std::fill_n(gates, kPooled, 0.0F);
      return;
    }
    load_row(dtype, gate_row, channels.size(), gates);
    if (const auto& bias = args_.bias)
      add_row(bias->dtype, bias->at(place % args_.rate, first), channels.size(), 1, gates);
  }

  [[nodiscard]] std::array<const std::byte*, 2> rows_of(Index place, Index channel) const {
    const Index token = place + shift_;
    if (token >= index_at(args_.offsets, sequence_) || !args_.state || !args_.state_table) {
      return {args_.values.at(token, channel),
              args_.gates ? args_.gates->at(token, channel) : nullptr};
    }
    const TensorView& state = *args_.state;
    const TensorView& table = *args_.state_table;
    const Index page = index_at(table, sequence_, place / state.shape[1] % table.shape[1]);
    const Index row = place % state.shape[1];
    return {state.at(page, row, channel), state.at(page, row, args_.values.shape[1] + channel)};
  }

  const PoolArgs& args_;
  Index sequence_;
  Index shift_;  ///< From a place in the sequence to its token
  Range places_;
};

void pool_groups(const PoolArgs& args, const Launch& launch) {
  const Index width = args.out.shape[1];
  const int threads = threads_for(static_cast<double>(16 * args.values.size()), launch.threads);
  parallel_for(args.out.shape[0], threads, [&](Index token, int /*thread*/) {
    const auto place = read<TokenPlace>(args.places.at(token));
    for (Index first = 0; first < width; first += kPooled) {
      const Range channels{first, std::min(first + kPooled, width)};
      if (place.closed >= 0) {
        Group(args, token, place).pool(channels, args.out.at(token, first));
      } else {
        std::memset(args.out.at(token, first), 0, 4 * channels.size());
      }
    }
  });
}

void rank_blocks(const RankBlocksArgs& args, const Launch& launch) {
  const int threads = threads_for(static_cast<double>(args.scores.size()), launch.threads);
  parallel_for(args.scores.shape[0], threads, [&](Index t, int /*thread*/) {
    const Index blocks = ceil_div(index_at(args.visible, t), args.block_size);
    write(args.blocks.at(t), blocks);
    for (Index block = 0; block < blocks; ++block) {
      float best = block + 1 == blocks ? -kMinusInfinity : kMinusInfinity;
      for (Index i = 0; block + 1 < blocks && i < args.block_size; ++i) {
        const auto score = read<float>(args.scores.at(t, block * args.block_size + i));
        if (score > best || std::isnan(score)) best = score;
      }
      write(args.out.at(t, block), best);
    }
  });
}

void keep_blocks(const KeepBlocksArgs& args, const Launch& launch) {
  const Index width = args.scores.shape[1];
  const int threads = threads_for(static_cast<double>(args.scores.size()), launch.threads);
  parallel_for(args.scores.shape[0], threads, [&](Index t, int /*thread*/) {
    const auto kept = [&](Index i) { return index_at(args.kept, t, i); };
    for (Index first = 0; first < width; first += args.block_size) {
      if (is_kept(first / args.block_size, args.kept.shape[1], kept)) continue;
      for (Index i = first; i < std::min(first + args.block_size, width); ++i)
        write(args.scores.at(t, i), kMinusInfinity);
    }
  });
}

}  // namespace

constinit const Kernel<TokenPlacesArgs> kTokenPlaces{token_places};
constinit const Kernel<ListSlotsArgs> kListSlots{list_slots};
constinit const Kernel<PoolArgs> kPoolGroups{pool_groups};
constinit const Kernel<RankBlocksArgs> kRankBlocks{rank_blocks};
constinit const Kernel<KeepBlocksArgs> kKeepBlocks{keep_blocks};

}  // namespace latenta::cpu::LATENTA_ISA
