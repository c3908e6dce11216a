#include "samples/self_check.hpp"

#include <array>

#include "core/matmul.hpp"
#include "samples/samples.hpp"

namespace latenta {
namespace {

/// Of a call that only gives a sample its form, a tensor needs no more than a dtype.
TensorView like(DType dtype) { return TensorView::dense(nullptr, dtype, {2, 2, 2}); }

constexpr TensorView kIndices{.dtype = DType::kInt64, .rank = 1};
constexpr TensorView kFloats{.dtype = DType::kFloat32, .rank = 3, .shape = {2, 2, 2}};

LatentCache cache_like(DType dtype, DType storage) {
  LatentCache cache{.latent = like(storage), .rope = like(dtype)};
  if (storage != dtype) cache.scale = TensorView::dense(nullptr, DType::kFloat32, {2, 2, 1});
  return cache;
}

class Comparison {
 public:
  Comparison(const KernelTable& first, const KernelTable& second) : tables_{&first, &second} {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
      // Few rows are read in place. Many fill two tiles of AMX and a part of a third.
      for (const Index rows : {0, 34}) {
        attention(dtype, rows);
        products(dtype, rows);
      }
      rows_of(dtype);
    }
  }

  [[nodiscard]] bool agrees() const { return agrees_; }

 private:
  template <typename Args>
  void compare(const Kernel<Args>* KernelTable::* entry, const Args& form,
               const SampleExtent& extent = {}) {
    if (!agrees_) return;
    std::array samples{Sample(extent), Sample(extent)};
    for (const int i : {0, 1})
      samples.at(i).run<Args>(*(tables_.at(i)->*entry), sample_of(form, samples.at(i)));
    agrees_ = samples[0].agrees_with(samples[1]);
  }

  void attention(DType dtype, Index rows) {
    const auto attend = [&](const Segment& keys, AttentionArgs form) {
      // Codes are multiplied as bfloat16 only if their groups are whole vectors.
      const SampleExtent extent{
          .attention = {.rows = rows, .depth = keys.k_scale ? 128 : 150, .width = 128, .keys = 83}};
      form.q = like(dtype);
      form.segments = {&keys, 1};
      form.lse = kFloats;
      compare(&KernelTable::attention, {form}, extent);
    };
    const auto decode = [&](DType storage, DType out, bool rounds, bool integers) {
      attend({.cache = cache_like(dtype, storage),
              .block_table = kIndices,
              .seq_lens = kIndices,
              .cu_seqlens_q = kIndices},
             {.q_rope = like(dtype),
              .round_probabilities = rounds,
              .integer_products = integers,
              .out = like(out)});
    };
    decode(dtype, DType::kFloat32, false, false);
    if (dtype == DType::kFloat16) {
      attend({.cache = cache_like(dtype, dtype),
              .block_table = kIndices,
              .seq_lens = kIndices,
              .cu_seqlens_q = kIndices,
              .bias = like(dtype),
              .bias_slopes = kFloats},
             {.q_rope = like(dtype), .out = kFloats, .softcap = 1});
    }
    // The other dtypes become floats as they are loaded, and then share the rest of their path.
    if (dtype != DType::kBFloat16) return;
    decode(dtype, dtype, false, false);
    for (const DType storage : {dtype, DType::kFloat8E4M3}) decode(storage, dtype, true, false);
    for (const DType storage : {DType::kFloat8E4M3, DType::kInt8})
      decode(storage, DType::kFloat32, false, false);
    decode(DType::kInt8, DType::kFloat32, false, true);
    attend({.cu_seqlens_q = kIndices, .cu_seqlens_k = kIndices, .k = like(dtype), .v = like(dtype)},
           {.out = kFloats});
    if (rows == 0) return;
    for (const DType storage : {dtype, DType::kFloat8E4M3}) {
      const TensorView pages = like(storage).split(2, 1);
      const Sample::Optional scale = storage == dtype ? std::nullopt : std::optional(kFloats);
      attend({.block_table = kIndices,
              .seq_lens = kIndices,
              .k = pages,
              .v = pages,
              .k_scale = scale,
              .v_scale = scale},
             {.out = kFloats});
    }
    attend({.cache = cache_like(dtype, dtype), .indices = kIndices},
           {.q_rope = like(dtype), .out = kFloats});
    for (const DType storage : {dtype, DType::kFloat8E4M3, DType::kInt8}) {
      compare(&KernelTable::index_scores, {.q = like(dtype),
                                           .head_weights = kFloats,
                                           .key_cache = cache_like(dtype, storage),
                                           .block_table = kIndices,
                                           .seq_lens = kIndices});
    }
  }

  void products(DType dtype, Index rows) {
    const SampleExtent extent{.rows = rows, .depth = 148};
    const TensorView one_head = TensorView::dense(nullptr, dtype, {2, 1, 2});
    compare(&KernelTable::bmm_transpose, {.a = one_head, .b = like(dtype), .out = kFloats}, extent);
    const auto project = [&](DType storage, bool blocks, bool packed, bool weight_only = false) {
      Projection projection{.weight = like(storage), .packed = packed, .weight_only = weight_only};
      if (is_quantised(storage)) projection.scale = TensorView{.rank = blocks ? 2 : 1};
      compare(&KernelTable::project, {.x = one_head, .projection = projection, .out = kFloats},
              extent);
      return projection;
    };
    const Projection plain = project(dtype, false, false);
    project(dtype, false, true);
    // Float32 activations multiply packed weights of these dtypes through readers of their own.
    for (const DType storage : {DType::kBFloat16, DType::kInt8}) {
      if (dtype == DType::kFloat32) project(storage, false, true, true);
    }
    if (dtype != DType::kBFloat16) return;
    for (const bool packed : {false, true}) {
      project(DType::kInt8, false, packed);
      for (const bool blocks : {false, true}) project(DType::kFloat8E4M3, blocks, packed);
    }
    compare(&KernelTable::bmm_transpose_fp8,
            {.a = one_head, .b = like(DType::kFloat8E4M3), .out = kFloats}, extent);
    const MlaWeights weights{
        .heads = 1, .q_up = plain, .kv_down = plain, .kv_norm = {like(dtype)}, .kv_up = plain};
    compare(&KernelTable::mla_preprocess,
            {.hidden = like(dtype),
             .weights = weights,
             .cos_sin = kFloats,
             .positions = kIndices,
             .cache = cache_like(dtype, dtype),
             .slots = kIndices,
             .q = like(dtype)},
            extent);
  }

  /// The kernels that use vectors, but multiply no matrices.
  void rows_of(DType dtype) {
    const TensorView values = like(dtype);
    for (const DType storage : {dtype, DType::kFloat8E4M3, DType::kInt8}) {
      const LatentCache cache = cache_like(dtype, storage);
      compare(&KernelTable::write_cache, {values, values, cache, kIndices});
      compare(&KernelTable::read_cache, {cache, kIndices, values, values});
    }
    for (const Pairing pairing : {Pairing::kHalves, Pairing::kAdjacent}) {
      MropeArgs rotation{
          .q = values, .positions = kIndices, .cos_sin = kFloats, .pairing = pairing};
      compare(&KernelTable::mrope, rotation);
      rotation.q_norm = {values};
      compare(&KernelTable::norm_rope, rotation);
    }
    const std::array states{values, values};
    compare(&KernelTable::merge_states, {.outs = states, .lses = states, .out = values});
    compare(&KernelTable::topk_indices, {.scores = values, .lengths = kIndices});
    compare(&KernelTable::scale_heads, {.heads = values, .gates = values});
    compare(&KernelTable::index_rows,
            {.source = values, .norm = LayerNorm{values, values}, .out = values});
    compare(&KernelTable::add_norm, {.source = values});
    compare(&KernelTable::gate_rows, {.out = values});
    compare(&KernelTable::add_chosen, {.weights = values});
    compare(&KernelTable::pool_groups, {.offsets = kIndices, .values = values, .gates = values});
  }

  std::array<const KernelTable*, 2> tables_;
  bool agrees_ = true;
};

}  // namespace

bool kernels_agree(const KernelTable& first, const KernelTable& second) {
  return Comparison(first, second).agrees();
}

}  // namespace latenta
