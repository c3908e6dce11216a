#include "cpu/blocks/attention.hpp"
#include "cpu/blocks/slots.hpp"
#include "cpu/kernels/kernels.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// All heads share one key, whose latent part is also the value.
class PagedKeys final : public KeySource {
 public:
  explicit PagedKeys(const MlaDecodeArgs& args) : args_(args) {}

  [[nodiscard]] Range keys_of(Index sequence) const override {
    return {0, index_at(args_.seq_lens, sequence)};
  }

  void locate(Index sequence, Index /*kv_head*/, Range keys, KeyRows& rows) const override {
    // Copies, which the stores to `rows` cannot alias: with pages of one token this loop is hot.
    const TensorView table = args_.block_table;
    const LatentCache cache = args_.cache;
    const Index page_size = cache.latent.shape[1];
    const auto address = [](const TensorView& part, Index size, Index page, Index row) {
      return static_cast<const std::byte*>(part.data) +
             (page * part.strides[0] + row * part.strides[1]) * size;
    };
    const Index latent_size = size_of(cache.latent.dtype);
    const Index rope_size = size_of(cache.rope.dtype);
    Index row = keys.begin % page_size;
    for (Index column = keys.begin / page_size, j = 0; j < keys.size(); ++column, row = 0) {
      const Index page = index_at(table, sequence, column);
      for (; row < page_size && j < keys.size(); ++row, ++j) {
        rows.key[0][j] = rows.value[j] = address(cache.latent, latent_size, page, row);
        rows.key[1][j] = address(cache.rope, rope_size, page, row);
        if (cache.scale) rows.scale[j] = address(*cache.scale, 4, page, row);
      }
    }
  }

 private:
  const MlaDecodeArgs& args_;
};

Attention attention_of(const MlaDecodeArgs& args) {
  return {.q = {args.q_latent, args.q_rope},
          .cu_seqlens_q = args.cu_seqlens_q,
          .sequences = args.seq_lens.shape[0],
          .kv_heads = 1,
          .min_split = 512,
          .scale = args.scale,
          .causal = args.causal,
          .round_probabilities = args.round_probabilities,
          .out = args.out,
          .lse = args.lse,
          .quantised = args.cache.scale
                           ? std::optional(QuantisedKeys{args.cache.latent.dtype,
                                                         scales_of(args.cache, nullptr)})
                           : std::nullopt};
}

void run(const MlaDecodeArgs& args, const Launch& launch) {
  attend(attention_of(args), PagedKeys(args), launch);
}

std::size_t scratch_size(const MlaDecodeArgs& args, const Launch& launch) {
  return attention_workspace_size(attention_of(args), launch.threads);
}

}  // namespace

constinit const Kernel<MlaDecodeArgs> kMlaDecode{run, scratch_size};

}  // namespace latenta::cpu::LATENTA_ISA
