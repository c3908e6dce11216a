#include "cpu/attention/attention.hpp"
#include "cpu/ops/kernels.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// Packed or padded keys and values.
class StridedKeys final : public KeySource {
 public:
  explicit StridedKeys(const VarlenAttentionArgs& args) : args_(args) {}

  [[nodiscard]] Range keys_of(Index sequence) const override {
    if (!args_.k_lens) return tokens_of(args_.cu_seqlens_k, sequence);
    const Index start = args_.k_starts ? index_at(*args_.k_starts, sequence) : 0;
    return {start, start + index_at(*args_.k_lens, sequence)};
  }

  void locate(Index sequence, Index kv_head, Range keys, KeyRows& rows) const override {
    const bool padded = args_.k_lens.has_value();
    const auto fill = [&](const TensorView& tensor, auto& addresses) {
      const Index head = tensor.shape[1] == 1 ? 0 : kv_head;
      const std::byte* first =
          padded ? tensor.at(sequence, head, keys.begin) : tensor.at(keys.begin, head);
      const Index stride = tensor.strides[padded ? 2 : 0] * size_of(tensor.dtype);
      for (Index j = 0; j < keys.size(); ++j) addresses[j] = first + j * stride;
    };
    fill(args_.k, rows.keys.row);
    fill(args_.k_rope ? *args_.k_rope : args_.k, rows.keys.rope);
    fill(args_.v, rows.values.row);
  }

 private:
  const VarlenAttentionArgs& args_;
};

Attention attention_of(const VarlenAttentionArgs& args) {
  return attention_by_head(args, args.cu_seqlens_q.shape[0] - 1, args.k.shape[1],
                           {.dtype = args.k.dtype, .rope_dtype = args.k.dtype});
}

void run(const VarlenAttentionArgs& args, const Launch& launch) {
  attend(attention_of(args), StridedKeys(args), launch);
}

std::size_t scratch_size(const VarlenAttentionArgs& args, const Launch& launch) {
  return attention_workspace_size(attention_of(args), StridedKeys(args),
                                  args.k.shape[args.k_lens ? 2 : 0], launch);
}

}  // namespace

constinit const Kernel<VarlenAttentionArgs> kVarlenAttention{run, scratch_size};

}  // namespace latenta::cpu::LATENTA_ISA
