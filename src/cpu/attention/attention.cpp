#include "cpu/attention/attention.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/attention/attention_block.hpp"
#include "cpu/attention/tile_reader.hpp"
#include "cpu/simd/codes.hpp"
#include "cpu/threads/parallel.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// Up to this size a workspace is not trimmed to the batch, so that an allocator can hand out the
/// same warm block at every step of a growing sequence.
constexpr std::size_t kSteadyWorkspace = std::size_t{4} << 20;

const Storage& value_storage(const Attention& attention) {
  return attention.values ? *attention.values : attention.keys;
}

/// Chooses pairs of bfloat16 only if they hold both the queries and the keys exactly. They do hold
/// 8-bit codes, whose scales then multiply each group's sums.
Format score_format(const Attention& attention) {
  const Storage& keys = attention.keys;
  const bool keys_fit = keys.has_codes()
                            ? keys.scales.group % kByteRun == 0
                            : keys.dtype == DType::kBFloat16 && !attention.args.q_scale;
  const bool rope_fits = attention.q[1].shape[2] == 0 || keys.rope_dtype == DType::kBFloat16;
  return keys_fit && rope_fits ? format_for(attention.q[1].dtype) : Format::kFloat;
}

bool multiplies_integers(const Attention& attention, const Storage& storage, Index width) {
  return attention.args.integer_products && storage.dtype == DType::kInt8 &&
         storage.scales.group % kIntegerRun == 0 && width % kIntegerRun == 0;
}

bool has_integer_values(const Attention& attention) {
  return multiplies_integers(attention, value_storage(attention), attention.args.out.shape[2]);
}

/// Pairs need probabilities that are rounded, or that a matrix unit takes as a sum of terms.
Format value_format(const Attention& attention) {
  const Storage& values = value_storage(attention);
  const bool rounds = attention.args.round_probabilities;
  const bool pairs = values.has_codes()
                         ? rounds && !kHasMatrixUnit && !has_integer_values(attention) &&
                               values.scales.group % kPanel == 0 && widens_codes_quickly()
                         : values.dtype == DType::kBFloat16 && (rounds || kHasMatrixUnit);
  return pairs ? score_format(attention) : Format::kFloat;
}

/// On a matrix unit, a probability is a sum of this many bfloat16 values.
int probability_terms(const Attention& attention) {
  if (attention.args.round_probabilities) return 1;
  return attention.args.out.dtype == DType::kFloat32 ? 3 : 2;
}

AttentionShape shape_of(const Attention& attention) {
  // A block's queries and outputs fill at most 400 KB of L2.
  const Index key_width = attention.q[0].shape[2] + attention.q[1].shape[2];
  const Index row_words =
      words_for(score_format(attention), key_width) + attention.args.out.shape[2];
  const Index group = attention.args.out.shape[1] / std::max<Index>(attention.kv_heads, 1);
  const std::optional<Index> window = attention.mask.window;
  Index rows = (Index{100} << 10) / std::max<Index>(row_words, 1);
  // A block attends to the windows of all its tokens, so those are few beside a window's keys.
  if (window) rows = std::min(rows, std::min(*window, 4 * kMaxBlockRows) / 4 * group);
  return {
      .kv_heads = attention.kv_heads,
      .group = group,
      .block_rows = std::clamp<Index>(rows / 64 * 64, 64, kMaxBlockRows),
      .min_split = attention.min_split,
      .tile = kHasMatrixUnit || value_format(attention) == Format::kFloat ? kKeyTile / 2 : kKeyTile,
      .causal = attention.mask.causal,
      .visible = attention.mask.visible ? &*attention.mask.visible : nullptr,
      .window = window,
      .first_visible = attention.mask.first_visible ? &*attention.mask.first_visible : nullptr};
}

/// Returns the most key heads that a task may take.
Index most_task_heads(const Attention& attention, const AttentionShape& shape) {
  // This many channels of a tile, and of the next, fill 512 KB of L2 in 16 bits.
  constexpr Index kChannels = 2048;
  if (shape.group > kHeadRows || !attention.keys.has_adjacent_heads ||
      !value_storage(attention).has_adjacent_heads)
    return 1;
  const Index width = attention.q[0].shape[2] + attention.args.out.shape[2];
  Index heads =
      std::clamp(kChannels / std::max<Index>(width, 1), Index{1}, kMaxBlockRows / kHeadRows);
  while (shape.kv_heads % heads != 0) --heads;
  return heads;
}

BlockShape block_shape_of(const Attention& attention, const AttentionShape& shape) {
  const std::optional<TensorView>& bias = attention.args.segments[0].bias;
  const Index tokens = attention.mask.cu_seqlens_q ? attention.args.out.shape[0] : 1;
  const Index rows = round_up(std::min(shape.block_rows, tokens * shape.group), kLanes);
  return {.rows = shape.task_heads > 1 ? shape.task_heads * kHeadRows : rows,
          .keys = shape.tile,
          .heads = shape.task_heads,
          .key_widths = {attention.q[0].shape[2], attention.q[1].shape[2]},
          .value_width = attention.args.out.shape[2],
          .query_dtype = attention.q[1].dtype,
          .key_storage = attention.keys,
          .value_storage = value_storage(attention),
          .separate_values = attention.values.has_value(),
          .score_format = score_format(attention),
          .value_format = value_format(attention),
          .probability_terms = probability_terms(attention),
          .integer_scores = multiplies_integers(attention, attention.keys, attention.q[0].shape[2]),
          .block_scores =
              attention.args.integer_products && attention.keys.blocks && !attention.args.q_scale,
          .integer_values = has_integer_values(attention),
          .coded_queries = attention.args.q_scale.has_value(),
          .hides = attention.mask.hide.has_value(),
          .softcap = attention.args.softcap.value_or(0),
          .bias_dtype = bias ? std::optional(bias->dtype) : std::nullopt};
}

struct ThreadShape {
  BlockShape block;
  Index merge_depth;
};

struct ThreadScratch {
  ThreadScratch(Arena& arena, const ThreadShape& shape)
      : block(arena, shape.block),
        states(arena, shape.merge_depth, {shape.block.rows, shape.block.value_width}),
        reader(arena, shape.block) {}

  AttentionBlock block;
  Repeated<State, StateShape> states;
  TileReader reader;
};

struct Scratch {
  Scratch(Arena& arena, const Attention& attention, const AttentionShape& cut,
          const BatchBounds& batch, int threads)
      : shape(cut),
        block(block_shape_of(attention, shape)),
        bounds(shape, batch, threads),
        partials(arena, bounds.partials, {block.rows, block.value_width}),
        of_thread(arena, bounds.workers, {block, bounds.merge_depth}) {}

  AttentionShape shape;
  BlockShape block;
  PlanBounds bounds;
  Repeated<State, StateShape> partials;
  Repeated<ThreadScratch, ThreadShape> of_thread;
};

/// What all threads of one call share.
struct Call {
  const Attention& attention;
  const KeySource& source;
  const Scratch& scratch;
  const AttentionPlan& plan;
  Index whole_rows;  ///< The rows of a block before it is cut to feed more threads

  /// Calls `body(row, token, head)` for these of a task's rows, in each of its key heads. `row`
  /// counts in the block and its state.
  template <typename Body>
  void for_each_row(const AttentionTask& task, Range rows, const Body& body) const {
    const Index group = scratch.shape.group;
    const Index first_token = plan.sequence(task.sequence).tokens.begin;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Index in_sequence = task.rows.begin + row;
      for (Index i = 0; i < scratch.shape.task_heads; ++i) {
        body(i * kHeadRows + row, first_token + in_sequence / group,
             (task.kv_head + i) * group + in_sequence % group);
      }
    }
  }

  void merge(Range rows, const State& into, const State& other) const {
    for (Index i = 0; i < scratch.shape.task_heads; ++i) {
      for (Index row = rows.begin; row < rows.end; ++row) into.merge(i * kHeadRows + row, other);
    }
  }

  void finish(const AttentionTask& task, Range rows, const State& state) const {
    for_each_row(task, rows,
                 [&](Index row, Index token, Index head) { finish_row(state, row, token, head); });
  }

  void finish_row(const State& state, Index row, Index token, Index head) const {
    const AttentionCall& args = attention.args;
    const float sink = args.sink ? read<float>(args.sink->at(head)) : kMinusInfinity;
    const float lse = state.finish(row, sink, args.out.dtype, args.out.at(token, head));
    if (args.lse) write(args.lse->at(token, head), lse);
    if (!args.max_logits) return;
    std::byte* stored = args.max_logits->at(token, head);
    const float largest = std::isfinite(lse) ? state.max[row] : lse;
    if (!args.raises_max_logits || largest > read<float>(stored) || std::isnan(largest))
      write(stored, largest);
  }
};

/// One thread's share of the tasks.
class Worker {
 public:
  Worker(const Call& call, Tickets& tickets, int thread)
      : call_(call), tickets_(tickets), scratch_(call.scratch.of_thread[thread]) {}

  void run() {
    claim_next_task();
    while (next_task_.sequence >= 0) {
      const AttentionTask task = next_task_;
      load_queries(task);
      attend_splits(task);
      if (task.partial < 0) call_.finish(task, {0, task.rows.size()}, state_at(task, 0));
    }
  }

 private:
  [[nodiscard]] State state_at(const AttentionTask& task, Index level) const {
    return level == 0 && task.partial >= 0 ? call_.scratch.partials[task.partial]
                                           : scratch_.states[level];
  }

  [[nodiscard]] bool has_queries_of(const AttentionTask& task) const {
    return task.sequence == loaded_.sequence && task.kv_head == loaded_.kv_head &&
           task.rows.begin == loaded_.rows.begin;
  }

  void prefetch_rows(const AttentionTask& task, const TensorView& tensor) {
    const Index bytes = tensor.shape[2] * size_of(tensor.dtype);
    if (bytes == 0 || task.sequence < 0) return;
    call_.for_each_row(task, {0, task.rows.size()}, [&](Index /*row*/, Index token, Index head) {
      prefetch_.add(tensor.at(token, head), bytes);
    });
  }

  void prefetch_queries(const AttentionTask& task) {
    if (has_queries_of(task)) return;
    for (const TensorView& span : call_.attention.q) prefetch_rows(task, span);
  }

  void prefetch_results(const AttentionTask& task) {
    if (task.partial < 0) prefetch_rows(task, call_.attention.args.out);
  }

  void load_queries(const AttentionTask& task) {
    if (has_queries_of(task)) return;
    loaded_ = task;
    const AttentionCall& args = call_.attention.args;
    const SequencePlan& sequence = call_.plan.sequence(task.sequence);
    const auto for_each_row = [&](const auto& body) {
      call_.for_each_row(task, {0, task.rows.size()}, body);
    };
    for_each_row([&](Index row, Index token, Index head) {
      for (int span = 0; span < kSpans; ++span)
        queries_.values[span][row] = call_.attention.q[span].at(token, head);
      queries_.visible[row] = call_.plan.visible_keys(
          task.sequence, (token - sequence.tokens.begin) * call_.scratch.shape.group);
    });
    if (const std::optional<TensorView>& scale = args.q_scale) {
      for_each_row([&](Index row, Index token, Index head) {
        queries_.scale[row] = scale->at(token, head);
      });
    }
    if (const std::optional<TensorView>& hide = call_.attention.mask.hide) {
      const Index batch = hide->shape[0] > 1 ? task.sequence : 0;
      for_each_row([&](Index row, Index token, Index /*head*/) {
        queries_.hide[row] = hide->at(batch, token - sequence.tokens.begin, sequence.dropped);
      });
    }
    if (const Segment& given = args.segments[0]; given.bias) {
      const TensorView& bias = *given.bias;
      const Index batch = bias.shape[0] > 1 ? task.sequence : 0;
      for_each_row([&](Index row, Index token, Index head) {
        queries_.bias[row] =
            bias.at(batch, bias.shape[1] > 1 ? head : 0, token - sequence.tokens.begin) +
            sequence.dropped * size_of(bias.dtype);
        queries_.slope[row] = given.bias_slopes ? read<float>(given.bias_slopes->at(head)) : 1;
      });
    }
    // The whole block's size chooses the scorers, so that the thread count changes no bit.
    const Index rows = sequence.tokens.size() * call_.scratch.shape.group;
    const Index whole =
        std::min(call_.whole_rows, rows - task.rows.begin / call_.whole_rows * call_.whole_rows);
    scratch_.block.load_queries(queries_, task.rows.size(), whole, args.scale);
  }

  void clear(const AttentionTask& task, const State& state) const {
    state.clear((call_.scratch.shape.task_heads - 1) * kHeadRows + task.rows.size());
  }

  /// Leaves the task's state at level 0. Splits merge as the digits of a binary counter carry.
  void attend_splits(const AttentionTask& task) {
    const Index split_keys = call_.plan.sequence(task.sequence).split_keys;
    Index levels = 0;
    const auto merge_top = [&] {
      const State top = state_at(task, --levels);
      call_.merge({0, task.rows.size()}, state_at(task, levels - 1), top);
    };
    if (task.first_tile == task.keys.end) {
      clear(task, state_at(task, 0));
      claim_next_task();
      return;
    }
    for (Index key = task.keys.begin, done = 1; key < task.keys.end; key += split_keys, ++done) {
      attend_split(task,
                   {std::max(key, task.first_tile), std::min(key + split_keys, task.keys.end)},
                   state_at(task, levels++));
      for (Index carry = done; carry % 2 == 0; carry /= 2) merge_top();
    }
    while (levels > 1) merge_top();
  }

  void attend_split(const AttentionTask& task, Range keys, const State& state) {
    clear(task, state);
    const Index step = call_.scratch.shape.tile;
    started_ = {};
    for (Index key = keys.begin; key < keys.end; key += step) {
      const Range tile{key, std::min(key + step, keys.end)};
      std::swap(rows_, next_rows_);
      if (tile.end < task.keys.end) {
        locate_next_tile(task, tile.end);
      } else {
        claim_next_task();
        prefetch_queries(next_task_);
      }
      attend_tile(task, tile, state);
    }
  }

  void attend_tile(const AttentionTask& task, Range tile, const State& state) {
    AttentionBlock& block = scratch_.block;
    if (block.is_streamed()) {
      return block.attend_streams(*rows_, tile, {next_rows_->keys.row.data(), next_keys_}, state,
                                  !std::exchange(started_[0], true));
    }
    const Index heads = call_.scratch.shape.task_heads;
    const bool has_bias = call_.scratch.block.bias_dtype.has_value();
    if (has_bias) call_.source.find_columns(task.sequence, tile, columns_);
    std::optional<Prefetcher> ahead;
    for (Index head = 0; head < heads; ++head) {
      if (head > 0) scratch_.reader.next_head(*rows_, tile.size());
      block.select_head(head);
      block.select_keys(tile);
      const Range seen{tile.begin,
                       has_bias ? tile.begin + block.select_by_bias(columns_) : tile.end};
      if (seen.size() == 0) continue;
      const bool first = !std::exchange(started_[head], true);
      if (has_bias && first) block.clear_idle_bands(state);
      if (!ahead)
        ahead = start_prefetching(task, tile, (heads - head) * block.work_for(seen.size()));
      block.attend(scratch_.reader.load(*rows_, seen), state, first, *ahead);
    }
  }

  Prefetcher start_prefetching(const AttentionTask& task, Range tile, Index work) {
    prefetch_.walk_pages();
    // The last tile prefetches the next task, and has little work under a causal mask. So the
    // tile before it prefetches the results.
    const Index tiles_left = ceil_div(task.keys.end - tile.begin, call_.scratch.shape.tile);
    if (tiles_left == 2 || (tiles_left == 1 && tile.begin == task.first_tile))
      prefetch_results(task);
    Prefetcher ahead = prefetch_.spread_over(work);
    if (call_.scratch.shape.task_heads > 1) ahead.keep_in_step();
    return ahead;
  }

  /// This runs one tile early, so that the next task's first tile is prefetched like any other.
  void claim_next_task() {
    next_task_ = call_.plan.task(tickets_.take());
    locate_next_tile(next_task_, next_task_.first_tile);
  }

  void locate_next_tile(const AttentionTask& task, Index key) {
    prefetch_.clear();
    const Index count = next_keys_ = std::min(call_.scratch.shape.tile, task.keys.end - key);
    if (count == 0) return;
    const Index first = call_.plan.sequence(task.sequence).keys.begin + key;
    call_.source.locate(task.sequence, task.kv_head, {first, first + count}, *next_rows_);
    if (!scratch_.block.is_streamed()) scratch_.reader.prefetch(*next_rows_, count, prefetch_);
  }

  [[maybe_unused]] MatrixUnit unit_;
  const Call& call_;
  Tickets& tickets_;
  ThreadScratch scratch_;
  AttentionTask loaded_;
  AttentionTask next_task_;
  QueryRows queries_;
  BiasColumns columns_;
  std::array<bool, kMaxBlockRows / kHeadRows>
      started_{};  ///< The key head has a tile in its split.
  std::array<KeyRows, 2> both_rows_;
  KeyRows* rows_ = both_rows_.data();
  KeyRows* next_rows_ = rows_ + 1;
  Index next_keys_ = 0;  ///< In `next_rows_`
  PrefetchList prefetch_;
};

/// Continues the pairwise merge over the pieces of a block, of which `task` is the first.
void merge_pieces(const Call& call, const AttentionTask& task, Range rows) {
  const Index pieces = call.plan.sequence(task.sequence).pieces;
  for (Index step = 1; step < pieces; step *= 2) {
    for (Index piece = 0; piece + step < pieces; piece += 2 * step) {
      call.merge(rows, call.scratch.partials[task.partial + piece],
                 call.scratch.partials[task.partial + piece + step]);
    }
  }
  call.finish(task, rows, call.scratch.partials[task.partial]);
}

/// Each thread takes an even share of the rows that were cut into pieces.
void merge_partials(const Call& call, int thread, int threads) {
  Index turn = 0;
  for (Index first = 0; first < call.plan.partials();) {
    const AttentionTask task = call.plan.task_of_partial(first);
    const Index share = ceil_div(task.rows.size(), threads);
    for (Index row = 0; row < task.rows.size(); row += share) {
      if (turn++ % threads == thread)
        merge_pieces(call, task, {row, std::min(row + share, task.rows.size())});
    }
    first += call.plan.sequence(task.sequence).pieces;
  }
}

Index most_keys_of(const Attention& attention, const KeySource& source) {
  Index most = 0;
  for (Index b = 0; b < attention.sequences; ++b) most = std::max(most, source.keys_of(b).size());
  return most;
}

}  // namespace

std::size_t attention_workspace_size(const Attention& attention, const KeySource& source,
                                     Index capacity, const Launch& launch) {
  const Index most_keys = launch.sized_for_contents ? most_keys_of(attention, source) : capacity;
  return attention_workspace_size(attention, most_keys, launch.threads);
}

std::size_t attention_workspace_size(const Attention& attention, Index most_keys, int threads) {
  const AttentionShape whole = shape_of(attention);
  const Index most_heads = most_task_heads(attention, whole);
  const auto size_for = [&](Index tokens, Index keys) {
    const auto size_with = [&](Index rows, Index heads) {
      Arena arena;
      arena.take<SequencePlan>(attention.sequences);
      AttentionShape cut = whole;
      cut.block_rows = rows;
      cut.task_heads = heads;
      const Scratch scratch(arena, attention, cut, {attention.sequences, tokens, keys}, threads);
      return arena.workspace_size();
    };
    std::size_t size = size_with(whole.block_rows, 1);
    if (most_heads > 1) size = std::max(size, size_with(whole.block_rows, most_heads));
    for (const Index rows : kSmallerBlocks) {
      if (threads > 1) size = std::max(size, size_with(rows, 1));
    }
    return size;
  };
  constexpr Index kAny = Index{1} << 24;
  return std::max(size_for(attention.args.out.shape[0], most_keys),
                  std::min(size_for(kAny, kAny), kSteadyWorkspace));
}

void attend(const Attention& attention, const KeySource& source, const Launch& launch) {
  Arena arena(launch.workspace);
  const BatchBounds batch{attention.sequences, attention.args.out.shape[0],
                          most_keys_of(attention, source)};
  const std::span sequences(arena.take<SequencePlan>(attention.sequences),
                            static_cast<std::size_t>(attention.sequences));
  double pairs = 0;
  for (Index b = 0; b < attention.sequences; ++b) {
    const Range tokens = tokens_of(attention.mask.cu_seqlens_q, b);
    const Range keys = source.keys_of(b);
    sequences[b] = {.tokens = tokens, .keys = keys};
    pairs += static_cast<double>(
        tokens.size() * attention.args.out.shape[1] *
        (std::min(keys.size(), attention.mask.window.value_or(keys.size())) + 1));
  }
  const Index widths = attention.q[0].shape[2] + attention.args.out.shape[2];
  const int threads = threads_for(pairs * static_cast<double>(widths), launch.threads);
  AttentionShape shape = shape_of(attention);
  const Index whole_rows = shape.block_rows;
  shape.task_heads = task_heads_for(shape, most_task_heads(attention, shape), sequences, threads);
  if (shape.task_heads == 1) shape.block_rows = block_rows_for(shape, sequences, threads);
  const Scratch scratch(arena, attention, shape, batch, launch.threads);
  const AttentionPlan plan(shape, sequences, threads);
  const Call call{attention, source, scratch, plan, whole_rows};
  Tickets tickets;
  const int team = plan.tasks() > 1 ? threads : 1;
  const auto work = [&](int thread) {
    if (thread < scratch.bounds.workers) Worker(call, tickets, thread).run();
  };
  if (plan.partials() == 0) return parallel(team, work);
  parallel(team, work, [&](int thread) { merge_partials(call, thread, team); });
}

}  // namespace latenta::cpu::LATENTA_ISA
