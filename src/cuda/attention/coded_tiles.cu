// Builds the tensor-core tiles that widen their keys.
#include "cuda/attention/attention_mma.cuh"

namespace latenta::cuda {

void run_coded_tile(const Gpu& gpu, int tile, const Attention& attention, Index blocks) {
  run_tile<TileFamily::kCoded>(gpu, tile, attention, blocks);
}

}  // namespace latenta::cuda
