#include "pattern.hpp"

#include <ggml-backend.h>
#include <ggml-impl.h>

#include <algorithm>

#include "attention.hpp"

namespace latenta_ggml {
namespace {

bool is_computed(const ggml_tensor& node) { return (node.flags & GGML_TENSOR_FLAG_COMPUTE) != 0; }

/// ggml counts the uses in the whole graph, also where this run is only a part of it.
bool has_one_reader(const ggml_cgraph& graph, const ggml_tensor& tensor) {
  const ggml_hash_set& known = graph.visited_hash_set;
  if (graph.use_counts == nullptr || known.size == 0) return false;
  const std::size_t place = ggml_hash_find(&known, &tensor);
  return place != GGML_HASHSET_FULL && ggml_bitset_get(known.used, place) &&
         graph.use_counts[place] == 1 && (tensor.flags & GGML_TENSOR_FLAG_OUTPUT) == 0;
}

/// Returns the node whose result an input is or views, or null if anything else reads that result.
ggml_tensor* producer_of(const ggml_cgraph& graph, ggml_tensor* input) {
  for (; has_one_reader(graph, *input); input = input->src[0]) {
    const ggml_op op = input->op;
    if (op != GGML_OP_VIEW && op != GGML_OP_PERMUTE && op != GGML_OP_RESHAPE)
      return is_computed(*input) && has_rows_of(*input, GGML_TYPE_F32) ? input : nullptr;
  }
  return nullptr;
}

bool are_same_rows(const Rows& a, const Rows& b) {
  return a.width == b.width && a.streams_join() && b.streams_join() &&
         a.joined().starts_like(b.joined());
}

/// Tells whether a node multiplies each head by a weight of its own, which is in ggml's usual
/// layout and stays in memory throughout the run.
bool multiplies_heads(const ggml_tensor& node) {
  // The parameters are precisions, which float32 satisfies, and a hint that must be absent.
  if (node.op != GGML_OP_MUL_MAT || !has_at_most(node, 2, 4) || node.op_params[1] != 0)
    return false;
  const ggml_tensor& weight = *node.src[0];
  return weight.ne[2] == node.ne[2] && weight.ne[3] == 1 && weight.op == GGML_OP_NONE &&
         weight.extra == nullptr && weight.buffer != nullptr &&
         ggml_backend_buffer_is_host(weight.buffer) &&
         ggml_backend_buffer_get_usage(weight.buffer) != GGML_BACKEND_BUFFER_USAGE_COMPUTE &&
         ggml_is_contiguous(&weight) &&
         (weight.type == GGML_TYPE_F32 || ggml_get_type_traits(weight.type)->to_float != nullptr) &&
         has_rows_of(*node.src[1], GGML_TYPE_F32) && has_rows_of(node, GGML_TYPE_F32);
}

/// Follows the queries back to the product that made their first channels.
ggml_tensor* absorbing_product(const ggml_cgraph& graph, ggml_tensor& attention) {
  Rows rows = Rows::tokens_first(*attention.src[0]);
  ggml_tensor* node = producer_of(graph, attention.src[0]);
  const auto steps_back = [&](ggml_op op) {
    return node != nullptr && node->op == op && has_at_most(*node, 2, 0) &&
           are_same_rows(rows, Rows::heads_first(*node));
  };
  const auto step_back = [&] {
    rows = Rows::heads_first(*node->src[0]);
    node = producer_of(graph, node->src[0]);
  };
  // A factor for a whole row commutes with the product. A concat's parameter is its axis.
  if (steps_back(GGML_OP_MUL) && node->src[1]->ne[0] == 1) step_back();
  if (steps_back(GGML_OP_CONCAT)) step_back();
  const bool is_found =
      node != nullptr && multiplies_heads(*node) && are_same_rows(rows, Rows::tokens_first(*node));
  return is_found ? node : nullptr;
}

}  // namespace

std::optional<Pattern> pattern_ending_at(const ggml_cgraph& graph, int index) {
  ggml_tensor* project = graph.nodes[index];
  // An evaluation callback ends a run at the node that it wants, and may read that node's inputs.
  if (index + 1 == graph.n_nodes || !is_computed(*project) || !multiplies_heads(*project))
    return {};
  ggml_tensor* node = producer_of(graph, project->src[1]);
  if (node == nullptr || node->op != GGML_OP_FLASH_ATTN_EXT || !Attention::takes(*node)) return {};
  const Attention attention(*node);
  ggml_tensor* absorb = absorbing_product(graph, *node);
  const std::span earlier(graph.nodes, index);
  if (absorb == nullptr || std::ranges::find(earlier, absorb) == earlier.end()) return {};

  // The form is chosen at the first product, so the mask must be an input of the graph.
  const auto is_ready = [](const ggml_tensor* x) { return x == nullptr || x->op == GGML_OP_NONE; };
  const Index latent = attention.v.width;
  const bool fits = attention.is_latent() && attention.streams_join() && absorb->ne[0] == latent &&
                    absorb->src[1]->ne[0] <= latent && project->ne[0] <= latent &&
                    are_same_rows(attention.out, Rows::tokens_first(*project->src[1]));
  if (!fits || !is_ready(attention.mask) || !is_ready(attention.kv_rows)) return {};
  return Pattern{absorb, node, project};
}

}  // namespace latenta_ggml
