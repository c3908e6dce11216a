#include "cpu/attention/cache_keys.hpp"
#include "cpu/ops/kernels.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

class PagedHeads final : public KeySource {
 public:
  explicit PagedHeads(const PagedAttentionArgs& args) : args_(args) {}

  [[nodiscard]] Range keys_of(Index sequence) const override {
    return {0, index_at(args_.seq_lens, sequence)};
  }

  void locate(Index sequence, Index kv_head, Range keys, KeyRows& rows) const override {
    const auto pages_of = [&](const TensorView& cache) {
      Pages pages(row_starts(cache, args_.nz));
      pages.data = cache.at(0, 0, cache.shape[2] == 1 ? 0 : kv_head);
      return pages;
    };
    const Pages k = pages_of(args_.k_cache);
    const Pages rope = args_.rope_cache ? pages_of(*args_.rope_cache) : k;
    const Pages v = pages_of(args_.v_cache);
    for_each_paged(args_.block_table, args_.k_cache.shape[1], sequence, keys,
                   [&](Index page, Index row, Index j) {
                     rows.keys.row[j] = k.at(page, row);
                     rows.keys.rope[j] = rope.at(page, row);
                     rows.values.row[j] = v.at(page, row);
                   });
  }

 private:
  const PagedAttentionArgs& args_;
};

Attention attention_of(const PagedAttentionArgs& args) {
  const DType dtype = args.k_cache.dtype;
  return attention_by_head(
      args, args.seq_lens.shape[0], args.k_cache.shape[2],
      {.dtype = dtype, .rope_dtype = dtype, .gap = strip_gap(args.k_cache, args.nz)});
}

void run(const PagedAttentionArgs& args, const Launch& launch) {
  attend(attention_of(args), PagedHeads(args), launch);
}

std::size_t scratch_size(const PagedAttentionArgs& args, const Launch& launch) {
  return attention_workspace_size(attention_of(args), PagedHeads(args),
                                  args.block_table.shape[1] * args.k_cache.shape[1], launch);
}

}  // namespace

constinit const Kernel<PagedAttentionArgs> kPagedAttention{run, scratch_size};

}  // namespace latenta::cpu::LATENTA_ISA
