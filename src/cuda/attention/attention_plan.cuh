// One block checks the lengths, chooses how to split them, and numbers the tasks. It may have a
// launch of its own, or run beside the blocks of an earlier kernel.
#pragma once

#include "cuda/attention/attention.cuh"

namespace latenta::cuda::planning {

/// What a task costs besides its keys, in keys: starting it, and writing and merging a split.
inline constexpr float kTaskCost = 64;
inline constexpr float kSplitCost = 64;

/// The work that one size of split leads to.
struct Estimate {
  float tasks = 0;
  float total = 0;
  float longest = 0;
  Index partial_rows = 0;

  LATENTA_DEVICE void add(const Estimate& other) {
    tasks += other.tasks;
    total += other.total;
    longest = fmaxf(longest, other.longest);
    partial_rows += other.partial_rows;
  }

  /// The lesser of two bounds on the time. The first is exact for even batches.
  [[nodiscard]] LATENTA_DEVICE float time(float workers) const {
    return fminf(ceilf(tasks / workers) * longest, total / workers + longest);
  }
};

struct Survey {
  int most_keys;
  bool bad_offsets;
};

template <int kThreads>
struct Shared {
  static constexpr int kWarps = kThreads / kWarp;

  Survey surveys[kWarps];
  Estimate estimates[kWarps][kWarp];
  Counts counts[kWarps];
};

LATENTA_DEVICE void fill_with_nan(const Attention& a, int token) {
  for (int head = 0; head < a.heads; ++head) {
    for (int i = 0; i < a.value_width; ++i)
      store_value(a.out.dtype, a.out.at(token, head), i, kNaN);
    store_totals(a, token, head, {kNaN, kNaN});
  }
}

/// Whether sequence b keeps the rule that offsets rise from 0 to `total`, or to no more than that
/// if they `may_end_early`.
LATENTA_DEVICE bool read_offsets(const Attention& a, const Strided& offsets, int b, int total,
                                 int& first, int& count, bool may_end_early = false) {
  const Index begin = offsets.index(b);
  const Index end = offsets.index(b + 1);
  if (begin < 0 || end < begin || end > total) return false;
  first = static_cast<int>(begin);
  count = static_cast<int>(end - begin);
  return (b > 0 || begin == 0) && (b + 1 < a.sequences || end == total || may_end_early);
}

/// False if offsets are bad, which leaves no row's sequence certain. A bad length spoils only its
/// own rows.
LATENTA_DEVICE bool read_sequence(const Attention& a, int b, SequencePlan& plan) {
  const KeyPlaces& places = a.places;
  plan = {.before = {},
          .first_token = b,
          .tokens = 1,
          .first_key = 0,
          .keys = 0,
          .skipped = 0,
          .split_keys = 0,
          .splits = 0};
  if (a.cu_seqlens_q.present &&
      !read_offsets(a, a.cu_seqlens_q, b, a.tokens, plan.first_token, plan.tokens)) {
    report(a.error_word, places.bad_offsets);
    return false;
  }
  const auto spoil = [&](BadIndex why) {
    report(a.error_word, why);
    for (; plan.tokens > 0; --plan.tokens) fill_with_nan(a, plan.first_token + plan.tokens - 1);
  };
  if (!places.cu_seqlens_k.present) {
    const Index start = places.k_starts.present ? places.k_starts.index(b) : 0;
    const Index length = places.k_lens.present ? places.k_lens.index(b) : places.room;
    if (start >= 0 && length >= 0 && length <= places.room - start) {
      plan.first_key = static_cast<int>(start);
      plan.keys = static_cast<int>(length);
    } else {
      spoil(places.bad_length);
    }
  } else if (!read_offsets(a, places.cu_seqlens_k, b, places.room, plan.first_key, plan.keys,
                           places.by_slot)) {
    report(a.error_word, BadIndex::kVarlenKeyOffsets);
    return false;
  }
  if (plan.tokens > 0 && (plan.tokens > a.mask_queries || plan.keys > a.mask_keys))
    spoil(BadIndex::kHide);
  return true;
}

template <int kThreads>
LATENTA_DEVICE Survey read_sequences(const Attention& a, Shared<kThreads>& shared) {
  Survey survey{0, a.sequences == 0};  // There are queries, so there must be a sequence.
  if (survey.bad_offsets) report(a.error_word, a.places.bad_offsets);
  for (int b = thread_id(); b < a.sequences; b += kThreads) {
    SequencePlan plan;
    survey.bad_offsets |= !read_sequence(a, b, plan);
    const int context = a.causal ? plan.keys - plan.tokens + 1 : plan.keys;
    if (!a.visible.present) plan.skipped = greater(greater(context, 0) - a.window, 0);
    if (plan.tokens > 0) survey.most_keys = greater(survey.most_keys, plan.keys - plan.skipped);
    a.plans[b] = plan;
  }
  for (int mask = kWarp / 2; mask > 0; mask /= 2) {
    survey.most_keys = greater(survey.most_keys, shuffle_xor(survey.most_keys, mask));
  }
  survey.bad_offsets = count_lanes(survey.bad_offsets) > 0;
  if (lane_id() == 0) shared.surveys[warp_id()] = survey;
  sync_block();
  for (const Survey& other : shared.surveys) {
    survey = {greater(survey.most_keys, other.most_keys), survey.bad_offsets || other.bad_offsets};
  }
  return survey;
}

/// Whole tiles, so that `count` splits hold `keys`.
LATENTA_DEVICE int keys_for(const Attention& a, int keys, int count) {
  return parts_of(greater(parts_of(keys, count), 1), a.tile_keys) * a.tile_keys;
}

/// Cuts a sequence into even splits of at most `limit` keys, which is a number of whole tiles.
LATENTA_DEVICE Counts split(const Attention& a, SequencePlan& plan, int limit) {
  const int keys = greater(plan.keys - plan.skipped, 0);
  plan.split_keys = keys_for(a, keys, greater(parts_of(keys, limit), 1));
  plan.splits = greater(parts_of(keys, plan.split_keys), 1);
  const Index blocks = Index{parts_of(plan.tokens * a.group, a.tile_rows)} * a.kv_heads;
  const Index merged = plan.splits > 1 ? plan.tokens * a.heads : 0;
  return {blocks * plan.splits, merged * plan.splits, merged};
}

LATENTA_DEVICE int invariant_limit(const Attention& a, const SequencePlan& plan) {
  const int count = lesser(kInvariantPartialRows / greater(plan.tokens * a.heads, 1), kMaxSplits);
  return greater(keys_for(a, plan.keys - plan.skipped, greater(count, 1)), kInvariantSplitKeys);
}

/// Each lane tries one number of splits for the longest sequence, from 1 to kMaxSplits.
template <int kThreads>
LATENTA_DEVICE int best_limit(const Attention& a, int most_keys, Shared<kThreads>& shared) {
  const int lane = lane_id();
  const int count = lane < 16   ? lane + 1
                    : lane < 24 ? 2 * lane - 14
                                : kMaxSplits - 12 * (kWarp - 1 - lane);
  const int limit = keys_for(a, most_keys, count);
  Estimate estimate;
  for (int b = warp_id(); b < a.sequences; b += kThreads / kWarp) {
    SequencePlan plan = a.plans[b];
    const Counts counts = split(a, plan, limit);
    const auto tasks = static_cast<float>(counts.tasks);
    const float cost =
        static_cast<float>(plan.split_keys) + kTaskCost + (plan.splits > 1 ? kSplitCost : 0);
    estimate.add({tasks, tasks * cost, tasks > 0 ? cost : 0, counts.partial_rows});
  }
  shared.estimates[warp_id()][lane] = estimate;
  sync_block();
  estimate = {};
  for (const auto& of_warp : shared.estimates) estimate.add(of_warp[lane]);
  // Lane 0 splits nothing, so it always fits.
  float time = estimate.partial_rows <= a.partial_rows
                   ? estimate.time(static_cast<float>(a.workers))
                   : kInfinity;
  int best = limit;
  for (int mask = kWarp / 2; mask > 0; mask /= 2) {
    const float other_time = shuffle_xor(time, mask);
    const int other = shuffle_xor(best, mask);
    if (other_time < time || (other_time == time && other > best)) {
      time = other_time;
      best = other;
    }
  }
  return best;
}

LATENTA_DEVICE Counts operator+(const Counts& a, const Counts& b) {
  return {a.tasks + b.tasks, a.partial_rows + b.partial_rows, a.merged_rows + b.merged_rows};
}

/// Of the lane `distance` before this one; zero if there is none.
LATENTA_DEVICE Counts of_earlier_lane(const Counts& own, int distance) {
  const int lane = greater(lane_id() - distance, 0);
  const Counts counts{shuffle(own.tasks, lane), shuffle(own.partial_rows, lane),
                      shuffle(own.merged_rows, lane)};
  return lane_id() >= distance ? counts : Counts{};
}

/// Each thread takes a run of sequences, and starts from the sum of the threads before it.
template <int kThreads>
LATENTA_DEVICE void number_tasks(const Attention& a, int limit, Shared<kThreads>& shared) {
  const int run = parts_of(a.sequences, kThreads);
  const int first = lesser(thread_id() * run, a.sequences);
  const int end = lesser(first + run, a.sequences);
  const auto split_sequence = [&](SequencePlan& plan) {
    return split(a, plan,
                 lesser(a.batch_invariant ? invariant_limit(a, plan) : limit, a.longest_split));
  };
  Counts through{};
  for (int b = first; b < end; ++b) {
    SequencePlan plan = a.plans[b];
    through = through + split_sequence(plan);
  }
  for (int distance = 1; distance < kWarp; distance *= 2)
    through = through + of_earlier_lane(through, distance);
  Counts before = of_earlier_lane(through, 1);
  if (lane_id() == kWarp - 1) shared.counts[warp_id()] = through;
  sync_block();
  for (int warp = 0; warp < warp_id(); ++warp) before = before + shared.counts[warp];
  for (int b = first; b < end; ++b) {
    SequencePlan plan = a.plans[b];
    plan.before = before;
    before = before + split_sequence(plan);
    a.plans[b] = plan;
  }
  if (thread_id() == kThreads - 1) *a.header = {before, 0};
}

/// The whole block calls it.
template <int kThreads>
LATENTA_DEVICE void plan(const Attention& a) {
  Shared<kThreads>& shared = *shared_at<Shared<kThreads>>(0);
  const Survey survey = read_sequences(a, shared);
  if (survey.bad_offsets) {
    for (int token = thread_id(); token < a.tokens; token += kThreads) fill_with_nan(a, token);
    if (thread_id() == 0) *a.header = {};
    return;
  }
  number_tasks(a, a.batch_invariant ? 0 : best_limit(a, survey.most_keys, shared), shared);
}

}  // namespace latenta::cuda::planning
