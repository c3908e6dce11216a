#include <memory>

#include "core/arena.hpp"
#include "cpu/attention/cache_keys.hpp"
#include "cpu/ops/kernels.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

struct Chosen {
  Index count;     ///< Of a token's indices that are not negative
  Index unbroken;  ///< Of those before the first that is
};

/// The call's own keys, or those of a further segment.
struct KeyList {
  KeyList(const SparseMlaArgs& args, Index i)
      : cache(i == 0 ? args.cache : args.segments[i - 1].cache),
        indices(i == 0 ? args.indices : args.segments[i - 1].indices.value_or(TensorView{})),
        counts(i == 0 ? args.counts : args.segments[i - 1].counts) {}

  const LatentCache& cache;
  TensorView indices;
  const std::optional<TensorView>& counts;
};

Index lists_of(const SparseMlaArgs& args) { return 1 + std::ssize(args.segments); }

/// Each token is a sequence, whose keys are the indices of all lists without the negative ones.
class ChosenKeys final : public KeySource {
 public:
  ChosenKeys(const SparseMlaArgs& args, Chosen* chosen, Cache* caches)
      : args_(args), lists_(lists_of(args)), chosen_(chosen), caches_(caches) {
    for (Index n = 0; n < lists_; ++n) {
      const KeyList list(args, n);
      std::construct_at(caches + n, list.cache);
      for (Index t = 0; t < list.indices.shape[0]; ++t) {
        Chosen so_far{};
        const std::optional<TensorView>& counts = list.counts;
        for (Index i = 0, end = counts ? index_at(*counts, t) : list.indices.shape[1]; i < end;
             ++i) {
          so_far.count += index_at(list.indices, t, i) >= 0 ? 1 : 0;
          if (so_far.count == i + 1) so_far.unbroken = i + 1;
        }
        chosen[t * lists_ + n] = so_far;
      }
    }
  }

  [[nodiscard]] Range keys_of(Index token) const override {
    Index count = 0;
    for (Index n = 0; n < lists_; ++n) count += chosen_[token * lists_ + n].count;
    return {0, count};
  }

  void locate(Index token, Index /*kv_head*/, Range keys, KeyRows& rows) const override {
    for (Index n = 0; n < lists_ && keys.end > 0; ++n) {
      const Chosen chosen = chosen_[token * lists_ + n];
      if (keys.begin < chosen.count)
        locate_in(KeyList(args_, n), caches_[n], token, chosen, keys, rows);
      keys = {keys.begin - chosen.count, keys.end - chosen.count};
    }
  }

 private:
  /// `keys` count from the list's first, and may reach past either of its ends.
  static void locate_in(const KeyList list, const Cache& cache, Index token, Chosen chosen,
                        Range keys, KeyRows& rows) {
    const Index page_size = cache.page_size;
    const Index end = std::min(keys.end, chosen.count);
    with_row_finder(cache, [&](const auto find) {
      for (Index i = std::clamp<Index>(keys.begin, 0, chosen.unbroken), key = i; key < end; ++i) {
        const Index slot = index_at(list.indices, token, i);
        if (slot < 0) continue;
        if (key >= keys.begin)
          find(slot / page_size, slot % page_size, key - keys.begin, rows.keys);
        ++key;
      }
    });
  }

  const SparseMlaArgs& args_;
  Index lists_;
  const Chosen* chosen_;
  const Cache* caches_;
};

Attention attention_of(const SparseMlaArgs& args) {
  Attention attention = latent_attention(args, args.indices.shape[0]);
  for (const Segment& segment : args.segments) {
    if (attention.keys.of_parts && exact_dtype_of(Cache(segment.cache).format) == DType::kFloat32)
      attention.keys.dtype = attention.keys.rope_dtype = DType::kFloat32;
  }
  return attention;
}

void run(const SparseMlaArgs& args, const Launch& launch) {
  Arena arena(launch.workspace);
  auto* caches = arena.take<Cache>(lists_of(args));
  const ChosenKeys keys(args, arena.take<Chosen>(args.indices.shape[0] * lists_of(args)), caches);
  Launch rest = launch;
  rest.workspace += arena.workspace_size();
  attend(attention_of(args), keys, rest);
}

Index most_chosen(const KeyList& list, const Launch& launch) {
  if (!launch.sized_for_contents || !list.counts) return list.indices.shape[1];
  Index most = 0;
  for (Index t = 0; t < list.indices.shape[0]; ++t)
    most = std::max(most, index_at(*list.counts, t));
  return most;
}

std::size_t scratch_size(const SparseMlaArgs& args, const Launch& launch) {
  Arena arena;
  arena.take<Cache>(lists_of(args));
  arena.take<Chosen>(args.indices.shape[0] * lists_of(args));
  Index most = 0;
  for (Index n = 0; n < lists_of(args); ++n) most += most_chosen(KeyList(args, n), launch);
  return arena.workspace_size() +
         attention_workspace_size(attention_of(args), most, launch.threads);
}

}  // namespace

constinit const Kernel<SparseMlaArgs> kSparseMla{run, scratch_size};

}  // namespace latenta::cpu::LATENTA_ISA
