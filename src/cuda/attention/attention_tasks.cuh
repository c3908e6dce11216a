// How a block finds its tasks in the plan, and where their rows come from and go.
#pragma once

#include "cuda/attention/attention.cuh"

namespace latenta::cuda {

/// The last sequence whose count is at most `i`; sequences that own nothing come before it. A whole
/// warp searches, 32 places at a time.
template <Index Counts::* kCount>
LATENTA_DEVICE int owner_of(const Attention& a, Index i) {
  int first = 0;
  for (int count = a.sequences; count > 1;) {
    const int step = parts_of(count, kWarp);
    const int offset = lane_id() * step;
    const int skipped =
        step * (count_lanes(offset < count && a.plans[first + offset].before.*kCount <= i) - 1);
    first += skipped;
    count = lesser(step, count - skipped);
  }
  return first;
}

/// A sequence's rows run through the heads of a group, then through its tokens.
struct Task {
  int sequence;
  int kv_head;
  int first_token;
  int first_row;
  int rows;        ///< 0 when the tasks have run out
  int key_origin;  ///< Of the sequence, along the keys' rows
  int first_key;
  int end_key;
  int last_window;      ///< From this key on, none lies before a row's window
  int context;          ///< Keys that the sequence's first token sees; may be negative
  Index first_partial;  ///< Negative unless the sequence is split
};

static_assert(sizeof(Task) + sizeof(unsigned) <= kTaskBytes);

/// How many of `keys` the call's `visible` leaves to a token.
LATENTA_DEVICE int limited(const Attention& a, int token, int keys) {
  if (!a.visible.present) return keys;
  return static_cast<int>(lesser<Index>(greater<Index>(a.visible.index(token), 0), keys));
}

/// Where the keys end that a token of a sequence sees; `context` is that of `Task`.
LATENTA_DEVICE int end_for(const Attention& a, int first_token, int context, int token) {
  return limited(a, first_token + token, greater(a.causal ? context + token : context, 0));
}

/// And where they begin, which may be negative.
LATENTA_DEVICE int begin_for(const Attention& a, int token, int end) {
  if (!a.first_visible.present) return end - a.window;
  return static_cast<int>(
      lesser<Index>(greater<Index>(a.first_visible.index(token), end - a.window), end));
}

struct Reach {
  int first_begin;
  int last_begin;
  int end;
};

/// Of the tokens from `first` to `last`. A whole warp calls it.
LATENTA_DEVICE Reach reach_of(const Attention& a, int first_token, int context, int first,
                              int last) {
  const int most = end_for(a, first_token, context, last);
  Reach reach{begin_for(a, first_token + first, end_for(a, first_token, context, first)),
              begin_for(a, first_token + last, most), most};
  if (!a.visible.present && !a.first_visible.present) return reach;
  const auto join = [&](const Reach& other) {
    reach = {lesser(reach.first_begin, other.first_begin),
             greater(reach.last_begin, other.last_begin), greater(reach.end, other.end)};
  };
  for (int token = first + lane_id(); token <= last; token += kWarp) {
    const int end = end_for(a, first_token, context, token);
    const int begin = begin_for(a, first_token + token, end);
    join({begin, begin, end});
  }
  for (int mask = kWarp / 2; mask > 0; mask /= 2) {
    join({shuffle_xor(reach.first_begin, mask), shuffle_xor(reach.last_begin, mask),
          shuffle_xor(reach.end, mask)});
  }
  return reach;
}

LATENTA_DEVICE Task task_at(const Attention& a, Index i) {
  const int b = owner_of<&Counts::tasks>(a, i);
  const SequencePlan plan = a.plans[b];
  const auto local = static_cast<int>(i - plan.before.tasks);
  const int rows = plan.tokens * a.group;
  const int blocks = parts_of(rows, a.tile_rows);
  // Tasks that read the same keys run together. Later blocks see more keys, so they go first.
  const int split = local / (blocks * a.kv_heads);
  const int first_row = (blocks - 1 - local / a.kv_heads % blocks) * a.tile_rows;
  const int end_row = lesser(first_row + a.tile_rows, rows);
  const int context = a.causal ? plan.keys - plan.tokens + 1 : plan.keys;
  const Reach reach =
      reach_of(a, plan.first_token, context, first_row / a.group, (end_row - 1) / a.group);
  const int split_key = plan.skipped + split * plan.split_keys;
  const int end_key =
      split_key + lesser(greater(reach.end, split_key) - split_key, plan.split_keys);
  return {.sequence = b,
          .kv_head = local % a.kv_heads,
          .first_token = plan.first_token,
          .first_row = first_row,
          .rows = end_row - first_row,
          .key_origin = plan.first_key,
          .first_key = lesser(greater(split_key, reach.first_begin), end_key),
          .end_key = end_key,
          .last_window = reach.last_begin,
          .context = context,
          .first_partial = plan.splits > 1
                               ? plan.before.partial_rows + Index{split} * plan.tokens * a.heads
                               : -1};
}

/// Runs `body(task)` with the whole block, for as many tasks as it draws. The task lies in shared
/// memory, where it takes no registers; `body` has the rest of that memory to itself.
template <typename Body>
LATENTA_DEVICE void for_each_task(const Attention& a, const Body& body) {
  Task& task = *shared_at<Task>(0);
  unsigned& ticket = *shared_at<unsigned>(sizeof(Task));
  if (thread_id() == 0) ticket = blockIdx.x;
  for (;;) {
    // All threads are done with the task before.
    sync_block();
    if (warp_id() == 0) {
      const Task drawn = ticket < a.header->total.tasks ? task_at(a, ticket) : Task{};
      if (lane_id() == 0) task = drawn;
    }
    sync_block();
    if (task.rows == 0) return;
    body(static_cast<const Task&>(task));
    if (thread_id() == 0) ticket = gridDim.x + fetch_and_increment(&a.header->tickets);
  }
}

/// One of a task's rows.
class TaskRow {
 public:
  LATENTA_DEVICE TaskRow(const Attention& a, const Task& task, int row)
      : a_(a),
        task_(task),
        token_((task.first_row + row) / a.group),
        head_(task.kv_head * a.group + (task.first_row + row) % a.group) {}

  [[nodiscard]] LATENTA_DEVICE const std::byte* query(int part) const {
    return a_.q[part].at(task_.first_token + token_, head_);
  }

  /// It sees the task's keys before this one.
  [[nodiscard]] LATENTA_DEVICE int end_key() const { return lesser(task_.end_key, own_end()); }

  /// And none before this one, which may be negative.
  [[nodiscard]] LATENTA_DEVICE int first_key() const {
    return begin_for(a_, task_.first_token + token_, own_end());
  }

  /// Only with `hide`: its byte for each of the sequence's keys.
  [[nodiscard]] LATENTA_DEVICE const std::byte* hide() const {
    return a_.hide.at(task_.sequence, token_);
  }

  /// Only with `early_scale`: its score for the product with one of the sequence's keys.
  [[nodiscard]] LATENTA_DEVICE float score(float product, int key) const {
    const float capped = capped_score(a_, product);
    if (!a_.bias.present || key >= task_.end_key) return capped;
    const float bias = load_value(a_.bias.dtype, a_.bias.at(task_.sequence, head_, token_), key);
    const float slope = a_.bias_slopes.present ? a_.bias_slopes.number(head_) : 1;
    return bias == -kInfinity ? bias : fmaf(bias, slope, capped);
  }

  /// Only for int8 queries.
  [[nodiscard]] LATENTA_DEVICE float q_scale() const {
    return a_.q_scale.number(task_.first_token + token_, head_);
  }

  /// Entry i of a part of its query.
  [[nodiscard]] LATENTA_DEVICE float query(int part, int i) const {
    if (part > 0 || !a_.q_scale.present) return load_value(a_.q[1].dtype, query(part), i);
    return static_cast<float>(static_cast<std::int8_t>(query(0)[i])) * q_scale();
  }

  [[nodiscard]] LATENTA_DEVICE DType out_dtype() const {
    return is_split() ? DType::kFloat32 : a_.out.dtype;
  }

  [[nodiscard]] LATENTA_DEVICE std::byte* out() const {
    if (is_split())
      return reinterpret_cast<std::byte*>(a_.partial_outs + partial() * a_.partial_pitch);
    return a_.out.at(task_.first_token + token_, head_);
  }

  /// What the weighted values are divided by. A sink waits for the merge of a split row.
  [[nodiscard]] LATENTA_DEVICE float divisor(RowTotals totals) const {
    return totals.sum + (is_split() ? 0 : sink_weight(a_, head_, totals));
  }

  LATENTA_DEVICE void store(RowTotals totals) const {
    if (is_split()) {
      a_.partial_totals[partial()] = totals;
    } else {
      store_totals(a_, task_.first_token + token_, head_, totals);
    }
  }

 private:
  [[nodiscard]] LATENTA_DEVICE int own_end() const {
    return end_for(a_, task_.first_token, task_.context, token_);
  }
  [[nodiscard]] LATENTA_DEVICE bool is_split() const { return task_.first_partial >= 0; }
  [[nodiscard]] LATENTA_DEVICE Index partial() const {
    return task_.first_partial + Index{token_} * a_.heads + head_;
  }

  const Attention& a_;
  const Task& task_;
  int token_;  ///< Within the sequence
  int head_;
};

/// An entry of the block table. Its words stay apart, so that nothing waits for the load before
/// the page is used.
struct Page {
  std::uint32_t low = 0;
  std::uint32_t high = 0;

  Page() = default;

  LATENTA_DEVICE Page(const KeyPlaces& places, int sequence, int key) {
    const Strided& table = places.block_table;
    const auto* words = reinterpret_cast<const std::uint32_t*>(
        table.at(sequence, static_cast<unsigned>(key) / places.entry_keys));
    low = words[0];
    if (table.dtype == DType::kInt64) high = words[1];
  }

  [[nodiscard]] LATENTA_DEVICE bool exists(const KeyPlaces& places) const {
    return high == 0 && low < static_cast<std::uint32_t>(places.entries);
  }

  /// Whether the entry stands for no key.
  [[nodiscard]] LATENTA_DEVICE bool is_none(const KeyPlaces& places) const {
    return places.sparse && (places.block_table.dtype == DType::kInt64 ? high : low) >> 31 != 0;
  }

  /// The page and the row of `key`, which this entry holds.
  [[nodiscard]] LATENTA_DEVICE std::array<unsigned, 2> place(const KeyPlaces& places,
                                                             int key) const {
    const unsigned count = places.sparse ? low : key;
    const unsigned pages = count / places.page_size;
    return {places.sparse ? pages : low, count - pages * places.page_size};
  }

  LATENTA_DEVICE static void report_missing(const Attention& a) {
    report(a.error_word, a.places.bad_entry);
  }
};

}  // namespace latenta::cuda
