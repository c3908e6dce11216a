// A warp turns a token's row into int8.
#include "cuda/matmul/gemm.cuh"

namespace latenta::cuda {
namespace {

constexpr int kThreads = 128;

struct Rows {
  Strided input;
  Strided scale;
  Strided offset;
  Strided values;
  Strided factors;
  Index tokens;
  int width;
  bool through_float16;
};

__global__ void __launch_bounds__(kThreads, kLightResident<kThreads>)
    quantise_kernel(const __grid_constant__ Rows r) {
  const Index token = grid_warp();
  if (token >= r.tokens) return;
  const auto value = [&](int i) { return load_value(r.input.dtype, r.input.at(token), i); };
  const float largest = largest_magnitude(0, r.width, value);
  const float scale = r.scale.present ? r.scale.number(0) : largest / kLargestInt8;
  quantise(0, r.width, value, scale, r.offset.present ? r.offset.number(0) : 0, r.through_float16,
           {DType::kInt8, r.values.at(token)});
  // A static scale is part of the columns'. int8 has no NaN, so the row's factor carries it.
  if (lane_id() == 0) r.factors.number(token) = r.scale.present ? (largest >= 0 ? 1 : kNaN) : scale;
}

}  // namespace

void quantise_input(const Gpu& gpu, const TensorView& input, const Projection& projection,
                    const QuantisedRows& target) {
  const std::optional<RowQuantiser> quantiser = quantiser_of(projection);
  if (!quantiser) return;
  const Index tokens = input.shape[0];
  gpu.run(quantise_kernel, {ceil_div(tokens, kThreads / kWarp), kThreads},
          Rows{Strided(input), Strided(quantiser->scale), Strided(quantiser->offset),
               Strided(target.values), Strided(target.scales), tokens,
               static_cast<int>(input.shape[1]), target.through_float16});
}

}  // namespace latenta::cuda
