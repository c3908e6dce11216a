// Builds the tensor-core tiles whose values are their 16-bit keys.
#include "cuda/attention/attention_mma.cuh"

namespace latenta::cuda {

void run_latent_tile(const Gpu& gpu, int tile, const Attention& attention, Index blocks) {
  run_tile<TileFamily::kLatent>(gpu, tile, attention, blocks);
}

}  // namespace latenta::cuda
