// LIGHTNING_INDEXER and TOP_K, by which a sparse model selects its keys.
#pragma once

#include "mask.hpp"

namespace latenta_ggml {

bool takes_indexer(const ggml_tensor& node);
void run_indexer(const ggml_tensor& node, Masks& masks, Team& team);

bool takes_top_k(const ggml_tensor& node);
void run_top_k(const ggml_tensor& node, Masks& masks, Team& team);

}  // namespace latenta_ggml
