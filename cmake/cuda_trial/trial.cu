// The host compiler's own headers are where nvcc fails with a version that it does not support.
#include <cuda_runtime.h>

#include <cmath>
#include <concepts>
#include <functional>
#include <span>
#include <string>

template <std::floating_point T>
__global__ void root(std::span<T> values) {
  values[threadIdx.x] = std::sqrt(values[threadIdx.x]);
}

int main() {
  root<<<1, 1>>>(std::span<float>());
  return cudaGetLastError();
}
