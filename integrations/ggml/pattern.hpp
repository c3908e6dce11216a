// Finds absorbed MLA in a graph:
//
//   mul_mat(wk_b, q_nope) -> [concat with q_rope] -> [mul by a number for each row]
//     -> FLASH_ATTN_EXT -> mul_mat(wv_b)
#pragma once

#include <ggml.h>

#include <optional>

namespace latenta_ggml {

struct Pattern {
  ggml_tensor* absorb;  ///< The product with wk_b
  ggml_tensor* attention;
  ggml_tensor* project;  ///< The product with wv_b
};

/// Returns the pattern that ends at a node, if all of it is computed in this run of the graph, and
/// nothing else can read a result before the last.
std::optional<Pattern> pattern_ending_at(const ggml_cgraph& graph, int index);

}  // namespace latenta_ggml
