// The steps and stages of the layers. Their public structs refer to a layer and a step, so each
// call is read into a struct that holds those.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "layer/plain/plain.hpp"
#include "operators.hpp"

namespace latenta::bindings {
namespace {

/// The longest of `seq_lens`, if the host can read them. The layer's check refuses unsound ones.
std::optional<Index> longest_of(const TensorView& seq_lens) {
  const bool is_index = seq_lens.dtype == DType::kInt32 || seq_lens.dtype == DType::kInt64;
  if (seq_lens.device != Device::kCpu || seq_lens.rank != 1 || !is_index) return std::nullopt;
  Index longest = 0;
  for (Index b = 0; b < seq_lens.shape[0]; ++b) longest = std::max(longest, index_at(seq_lens, b));
  return longest;
}

struct MlaCall {
  /// Completes the layer and the step. A step without lengths is a decode step, which a GPU may
  /// replay with any lengths that the block table holds.
  void prepare_for(const LayerShape& shape) {
    layer.weights.fp8_heads = fp8_heads;
    const Index capacity = step.block_table.shape[1] * layer.cache.latent.shape[1];
    routes = lengths ? plan(shape, *lengths, new_tokens, step.causal)
                     : plan_decode(shape, step.seq_lens.shape[0], step.slots.shape[0],
                                   longest_of(step.seq_lens).value_or(capacity));
    step.plan = routes;
  }

  Layer layer;
  std::optional<Fp8Heads> fp8_heads;
  Step step;
  std::optional<std::span<const Index>> lengths;
  std::span<const Index> new_tokens;
  TensorView hidden;
  Projected projected;
  Queries queries;
  TensorView out;
  std::vector<Route> routes;
};

struct CompressedCall {
  /// Scratch memory follows the entry table's width, so this drops the columns that are not in use.
  const CompressedStep& trimmed_step() {
    const CompressedCaches& caches = layer.caches;
    const std::optional<Index> longest = longest_of(step.seq_lens);
    if (!longest || !caches.entries || !step.entry_table || step.entry_table->rank != 2)
      return step;
    const Index page_size =
        std::min(caches.entries->latent.shape[1],
                 (caches.keys ? *caches.keys : *caches.entries).latent.shape[1]);
    if (page_size < 1 || layer.weights.rate < 1) return step;
    Index& columns = step.entry_table->shape[1];
    const Index full = *longest / layer.weights.rate / page_size;
    if (full < columns) columns = full + 1;
    return step;
  }

  CompressedLayer layer;
  CompressedStep step;
  TensorView hidden;
  CompressedQueries queries;
  TensorView out;
};

struct CompressedOutCall {
  CompressedWeights weights;
  TensorView values;
  TensorView cos_sin;
  TensorView positions;
  TensorView out;
};

}  // namespace

LATENTA_FIELDS(MlaCall, layer, fp8_heads, step, lengths, new_tokens, hidden, projected, queries,
               out)
LATENTA_FIELDS(CompressedCall, layer, step, hidden, queries, out)
LATENTA_FIELDS(CompressedOutCall, weights, values, cos_sin, positions, out)
LATENTA_FIELDS(Gating, tanh_gelu, limit)
LATENTA_FIELDS(MlpWeights, gate, up, down, gating)
LATENTA_FIELDS(Routing, experts, weights)
LATENTA_FIELDS(MlpArgs, x, mlp, routing, out)
LATENTA_FIELDS(PlainLayer, attention_norm, q, k, v, o, q_norm, k_norm, mlp_norm, mlp, k_cache,
               v_cache, scale, round_probabilities)
LATENTA_FIELDS(PlainLayersArgs, hidden, layers, cos, sin, slots, block_table, seq_lens,
               cu_seqlens_q, first_visible, window, out)

namespace {

void define_mla(nb::module_& module) {
  define<MlaCall>(module, "mla_layer", [](MlaCall& call, const Context& context) {
    call.prepare_for(shape_of(call.layer));
    run({call.layer, call.step, call.hidden, call.out}, context);
  });
  define<MlaCall>(module, "mla_prepare", [](MlaCall& call, const Context& context) {
    call.prepare_for(shape_of(call.layer));
    prepare(PrepareArgs{call.layer, call.step, call.hidden, call.queries}, context);
  });
  define<MlaCall>(module, "mla_rotate_and_cache", [](const MlaCall& call, const Context& context) {
    rotate_and_cache({call.layer, call.step, call.projected, call.queries}, context);
  });
  define<MlaCall>(module, "mla_attend", [](MlaCall& call, const Context& context) {
    const LayerWeights& weights = call.layer.weights;
    const auto& kv_up = weights.attention.kv_up.weight.shape;
    const Index value_dim = call.out.shape[2];
    const Index nope_dim = kv_up[0] / std::max<Index>(weights.attention.heads, 1) - value_dim;
    call.prepare_for({kv_up[1], nope_dim, value_dim, weights.top_k});
    attend({call.layer, call.step, call.queries, call.out}, context);
  });
  module.def("plan", [](const std::array<Index, 3>& widths, std::optional<Index> top_k,
                        const std::vector<Index>& lengths, const std::vector<Index>& new_tokens,
                        bool causal) {
    std::vector<std::tuple<std::string_view, Index, Index, Index, Index>> routes;
    for (const Route& x :
         plan({widths[0], widths[1], widths[2], top_k}, lengths, new_tokens, causal)) {
      routes.emplace_back(kPathNames.at(static_cast<std::size_t>(x.path)), x.first_sequence,
                          x.sequences, x.first_token, x.tokens);
    }
    return routes;
  });
}

void define_compressed(nb::module_& module) {
  using Call = CompressedCall;
  define<Call>(module, "compressed_layer", [](Call& call, const Context& context) {
    run(CompressedRunArgs{call.layer, call.trimmed_step(), call.hidden, call.out}, context);
  });
  define<Call>(module, "compressed_prepare", [](Call& call, const Context& context) {
    prefer_huge_pages(call.queries.q);
    prepare(CompressedPrepareArgs{call.layer, call.trimmed_step(), call.hidden, call.queries},
            context);
  });
  define<Call>(module, "compressed_attend", [](Call& call, const Context& context) {
    attend(CompressedAttendArgs{call.layer, call.trimmed_step(), call.queries, call.out}, context);
  });
  define<CompressedOutCall>(
      module, "compressed_project_out", [](const CompressedOutCall& call, const Context& context) {
        project_out(CompressedProjectOutArgs{call.weights, call.values, call.cos_sin,
                                             call.positions, call.out},
                    context);
      });
}

}  // namespace

void define_layers(nb::module_& module) {
  define_mla(module);
  define_compressed(module);
  define<MlpArgs>(module, "gated_mlp", gated_mlp);
  define<PlainLayersArgs>(module, "plain_layers", plain_layers);
}

}  // namespace latenta::bindings
