// Builds the tensor-core tiles that have 16-bit keys and values for each head.
#include "cuda/attention/attention_mma.cuh"

namespace latenta::cuda {

void run_head_tile(const Gpu& gpu, int tile, const Attention& attention, Index blocks) {
  run_tile<TileFamily::kHeads>(gpu, tile, attention, blocks);
}

}  // namespace latenta::cuda
