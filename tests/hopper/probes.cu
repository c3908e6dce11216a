// Runs one of Hopper's instructions on a small input: `probes NAME FILE`.
//
// It saves the output in FILE, and fails if plain arithmetic gives another. The same source builds
// for a GPU and for the emulation, whose files must then be equal.
#include <bit>
#include <cstdio>
#include <fstream>
#include <string_view>

#include "cuda/hopper/ptx.cuh"
#include "cuda/load/shared_tile.cuh"

namespace latenta::cuda {
namespace {

constexpr DType kType = DType::kBFloat16;
constexpr int kThreads = 128;
constexpr int kRows = 64;
constexpr int kKeys = 32;
constexpr int kWidth = 256;
constexpr int kColumns = 128;  // Of the output
using Tile = SharedTile<kWidth, true>;
constexpr int kSecond = kRows * Tile::kPitch;

enum class Probe : std::uint8_t { kSharedScores, kHeldScores, kValues, kRounding, kCodes, kBoxes };

struct Request {
  TensorMap keys;
  Probe probe;
  float* out;
};

/// Small integers have exact sums. For kRounding they differ widely in size.
constexpr float entry(Probe probe, int matrix, int row, int channel) {
  const unsigned hash = (matrix * 77'003U + row * 257U + channel) * 2'654'435'761U >> 16;
  const auto value = static_cast<float>(static_cast<int>(hash % 31) - 15);
  return probe == Probe::kRounding ? value / static_cast<float>(1 << hash / 31 % 20) : value;
}

LATENTA_DEVICE std::uint32_t pair_at(Probe probe, int matrix, int row, int channel) {
  return round_pair<kType>(entry(probe, matrix, row, channel),
                           entry(probe, matrix, row, channel + 1));
}

LATENTA_DEVICE int own_row(int lower) { return 16 * warp_id() + 8 * lower + lane_id() / 4; }
LATENTA_DEVICE int own_column(int step, int right) {
  return 16 * step + 8 * right + lane_id() % 4 * 2;
}

LATENTA_DEVICE void fill(Probe probe, int matrix, int rows) {
  for (int i = 2 * thread_id(); i < rows * kWidth; i += 2 * kThreads) {
    const int offset = matrix * kSecond + Tile::offset(i / kWidth, i % kWidth / 8) + i % 8 * 2;
    *shared_at<std::uint32_t>(offset) = pair_at(probe, matrix, i / kWidth, i % kWidth);
  }
}

/// Runs `start(sums, held)` for each 16 summed values, with A's fragment, and stores the sums.
template <int kSteps, typename Start>
LATENTA_DEVICE void multiply(const Request& request, int depth, const Start& start) {
  float sums[kSteps][2][4] = {};
  for (int step = 0; step < depth / 16; ++step) {
    Fragment held;
    for (int i = 0; i < 4; ++i)
      held.pairs[i] = pair_at(request.probe, 0, own_row(i % 2), own_column(step, i / 2));
    pin(held);
    pin(sums);
    fence_products();
    start(sums, held, 16 * step);
    commit_products();
    wait_for_products<0>();
    pin(sums);
  }
#pragma unroll
  for (int i = 0; i < 8 * kSteps; ++i) {
    request.out[own_row(i % 4 / 2) * kColumns + own_column(i / 8, i / 4 % 2) + i % 2] =
        sums[i / 8][i / 4 % 2][i % 4];
  }
}

/// Rows 0 and 1 get every e4m3 code but NaN, and rows 2 and 3 every int8 code.
LATENTA_DEVICE void widen_codes(float* out) {
  const std::uint32_t code = thread_id();
  const std::uint32_t number = code == 0x7F ? 0 : code;
  const Floats<2> pairs[2] = {
      widen_pair<kType>(
          CodeRun<kType, DType::kFloat8E4M3>(Words{{number * 0x101 + 0x8000}}).eight(false).at[0]),
      widen_pair<kType>(
          CodeRun<kType, DType::kInt8>(Words{{code * 0x101 + 0x8000}}).eight(false).at[0])};
  for (int row = 0; row < 4; ++row) out[row * kColumns + code] = pairs[row / 2].at[row % 2];
}

/// For kBoxes, the keys are stored in two pages, of which the second comes first.
constexpr int kPage = kKeys / 2;
constexpr int kArrivals = kSecond + kKeys * Tile::kPitch;

LATENTA_DEVICE void copy_keys(const Request& request) {
  constexpr int kBytes = kBoxRows * Tile::kPitch;
  if (thread_id() == 0) create_arrivals(kArrivals, kKeys / kBoxRows);
  sync_block();
  if (const int key = thread_id() * kBoxRows; key < kKeys) {
    arrive_and_announce(kArrivals, kBytes);
    copy_box(kSecond + thread_id() * kBytes, request.keys, 1 - key / kPage, key % kPage, kArrivals);
  }
  sync_block();
  wait_for_arrivals(kArrivals, 0);
}

TensorMap store_keys(std::uint16_t* pages) {
  for (int i = 0; i < kKeys * kWidth; ++i) {
    const float value = entry(Probe::kBoxes, 1, (i / kWidth + kPage) % kKeys, i % kWidth);
    pages[i] = std::bit_cast<std::uint32_t>(value) >> 16;
  }
  return tensor_map_of({pages, 2, kPage, kWidth, 2UL * kPage * kWidth, 2UL * kWidth})
      .value_or(TensorMap{});
}

__global__ void probe_kernel(const __grid_constant__ Request request) {
  const Probe probe = request.probe;
  if (probe == Probe::kCodes) return widen_codes(request.out);
  fill(probe, 0, kRows);
  if (probe == Probe::kBoxes) {
    copy_keys(request);
  } else {
    fill(probe, 1, kKeys);
  }
  publish_to_tensor_cores();
  sync_block();
  const auto a = Descriptor::along_rows(shared_address(0), Tile::kPitch);
  const auto keys = Descriptor::along_rows(shared_address(kSecond), Tile::kPitch);
  const auto values = Descriptor::down_columns(shared_address(kSecond), Tile::kPitch);
  if (probe == Probe::kValues) {
    multiply<8>(request, kKeys, [&](auto& sums, const Fragment& held, int key) {
      start_values<kType>(sums, 0, held, values.at(key, kColumns));
    });
  } else if (probe == Probe::kSharedScores) {
    multiply<2>(request, kWidth, [&](auto& sums, const Fragment& /*held*/, int channel) {
      start_scores<kType>(sums, a.at(0, channel), keys.at(0, channel), channel > 0);
    });
  } else {
    multiply<2>(request, kWidth, [&](auto& sums, const Fragment& held, int channel) {
      start_scores<kType>(sums, held, keys.at(0, channel), channel > 0);
    });
  }
}

double expected(Probe probe, int row, int column) {
  if (probe == Probe::kCodes) {
    if (row >= 2) return row == 2 ? column : row == 3 ? column - 128 : 0;
    const int exponent = column / 8;
    const double size = std::ldexp(column % 8 + (exponent > 0 ? 8 : 0), greater(exponent, 1) - 10);
    return column == 0x7F ? 0 : row == 0 ? size : -size;
  }
  double sum = 0;
  for (int k = 0; probe == Probe::kValues && k < kKeys; ++k)
    sum += double{entry(probe, 0, row, k)} * entry(probe, 1, k, kColumns + column);
  for (int k = 0; probe != Probe::kValues && column < kKeys && k < kWidth; ++k)
    sum += double{entry(probe, 0, row, k)} * entry(probe, 1, column, k);
  return sum;
}

int run(Probe probe, const char* file) {
  constexpr std::size_t kCount = std::size_t{kRows} * kColumns;
  void* memory = nullptr;
  // In any other mode, the emulation refuses a kernel that has not had its first check.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  cudaSetDevice(0);
  cudaError_t status =
      cudaHostAlloc(&memory, 4 * kCount + 2UL * kKeys * kWidth, cudaHostAllocMapped);
  auto* const out = static_cast<float*>(memory);
  if (status == cudaSuccess) {
    std::fill_n(out, kCount, 0);
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(1);
    config.blockDim = dim3(kThreads);
    config.dynamicSmemBytes = kArrivals + 8;
    cudaFuncSetAttribute(reinterpret_cast<const void*>(probe_kernel),
                         cudaFuncAttributeMaxDynamicSharedMemorySize, kArrivals + 8);
    const TensorMap keys = probe == Probe::kBoxes
                               ? store_keys(reinterpret_cast<std::uint16_t*>(out + kCount))
                               : TensorMap{};
    status = cudaLaunchKernelEx(&config, probe_kernel, Request{keys, probe, out});
  }
  if (status == cudaSuccess) status = cudaStreamSynchronize(nullptr);
  if (status != cudaSuccess) {
    std::puts(cudaGetErrorString(status));
    return 1;
  }
  std::ofstream(file, std::ios::binary).write(static_cast<const char*>(memory), 4 * kCount);
  const double allowed = probe == Probe::kRounding ? 0x1p-8 : 0;
  int wrong = 0;
  for (int i = 0; i < kRows * kColumns; ++i)
    wrong += std::abs(out[i] - expected(probe, i / kColumns, i % kColumns)) <= allowed ? 0 : 1;
  std::printf("%d values are wrong\n", wrong);
  return wrong == 0 ? 0 : 1;
}

}  // namespace
}  // namespace latenta::cuda

int main(int count, char** arguments) {
  constexpr std::array kNames{"shared_scores", "held_scores", "values",
                              "rounding",      "codes",       "boxes"};
  for (std::size_t i = 0; count == 3 && i < kNames.size(); ++i) {
    if (std::string_view(arguments[1]) == kNames[i])
      return latenta::cuda::run(static_cast<latenta::cuda::Probe>(i), arguments[2]);
  }
  for (const char* name : kNames) std::puts(name);
  return count == 1 ? 0 : 2;
}
