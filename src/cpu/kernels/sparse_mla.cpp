#include "core/arena.hpp"
#include "cpu/blocks/cache_keys.hpp"
#include "cpu/kernels/kernels.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

struct Chosen {
  Index count;     ///< Of a token's indices that are not negative
  Index unbroken;  ///< Of those before the first that is
};

/// Each token is a sequence, whose keys are its indices without the negative ones.
class ChosenKeys final : public KeySource {
 public:
  ChosenKeys(const SparseMlaArgs& args, Chosen* chosen) : args_(args), chosen_(chosen) {
    for (Index t = 0; t < args.indices.shape[0]; ++t) {
      Chosen so_far{};
      for (Index i = 0, end = args.counts ? index_at(*args.counts, t) : args.indices.shape[1];
           i < end; ++i) {
        so_far.count += index_at(args.indices, t, i) >= 0 ? 1 : 0;
        if (so_far.count == i + 1) so_far.unbroken = i + 1;
      }
      chosen[t] = so_far;
    }
  }

  [[nodiscard]] Range keys_of(Index token) const override { return {0, chosen_[token].count}; }

  void locate(Index token, Index /*kv_head*/, Range keys, KeyRows& rows) const override {
    const TensorView indices = args_.indices;
    const Index page_size = args_.cache.latent.shape[1];
    with_row_finder(args_.cache, [&](const auto find) {
      for (Index i = std::min(keys.begin, chosen_[token].unbroken), key = i; key < keys.end; ++i) {
        const Index slot = index_at(indices, token, i);
        if (slot < 0) continue;
        if (key >= keys.begin) find(slot / page_size, slot % page_size, key - keys.begin, rows);
        ++key;
      }
    });
  }

 private:
  const SparseMlaArgs& args_;
  const Chosen* chosen_;
};

Attention attention_of(const SparseMlaArgs& args) {
  return latent_attention(args, args.indices.shape[0]);
}

void run(const SparseMlaArgs& args, const Launch& launch) {
  Arena arena(launch.workspace);
  const ChosenKeys keys(args, arena.take<Chosen>(args.indices.shape[0]));
  Launch rest = launch;
  rest.workspace += arena.workspace_size();
  attend(attention_of(args), keys, rest);
}

Index most_chosen(const SparseMlaArgs& args, const Launch& launch) {
  if (!launch.sized_for_contents || !args.counts) return args.indices.shape[1];
  Index most = 0;
  for (Index t = 0; t < args.indices.shape[0]; ++t)
    most = std::max(most, index_at(*args.counts, t));
  return most;
}

std::size_t scratch_size(const SparseMlaArgs& args, const Launch& launch) {
  Arena arena;
  arena.take<Chosen>(args.indices.shape[0]);
  return arena.workspace_size() +
         attention_workspace_size(attention_of(args), most_chosen(args, launch), launch.threads);
}

}  // namespace

constinit const Kernel<SparseMlaArgs> kSparseMla{run, scratch_size};

}  // namespace latenta::cpu::LATENTA_ISA
