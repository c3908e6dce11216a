// Tensors that own exactly their bytes, so that a sanitizer sees any access past them.
#pragma once

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <random>
#include <thread>
#include <tuple>
#include <vector>

#include "core/index.hpp"
#include "cpu/threads/team.hpp"
#include "latenta/latenta.hpp"

namespace latenta::test {

class Tensor {
 public:
  /// Starts as NaN.
  Tensor(DType dtype, std::initializer_list<Index> shape)
      : view_(TensorView::dense(nullptr, dtype, shape)),
        bytes_(view_.size() * size_of(dtype), std::byte{0xFF}) {}

  /// Multiples of 1/8 in [-1, 1], which every dtype holds exactly.
  static Tensor random(DType dtype, std::initializer_list<Index> shape, unsigned seed) {
    Tensor tensor(dtype, shape);
    std::minstd_rand generator(seed);
    for (Index i = 0; i < tensor.view_.size(); ++i) {
      const float value = static_cast<float>(generator() % 17) / 8 - 1;
      const auto bits = std::bit_cast<std::uint32_t>(value);
      std::byte* target = &tensor.bytes_[i * size_of(dtype)];
      if (dtype == DType::kFloat32) {
        write(target, value);
      } else if (dtype == DType::kBFloat16 || value == 0) {
        write(target, static_cast<std::uint16_t>(bits >> 16));
      } else {
        const std::uint32_t magnitude = ((bits & 0x7FFFFFFF) >> 13) - (112 << 10);
        write(target, static_cast<std::uint16_t>((bits >> 16 & 0x8000) | magnitude));
      }
    }
    return tensor;
  }

  [[nodiscard]] TensorView view() const {
    TensorView view = view_;
    view.data = const_cast<std::byte*>(bytes_.data());
    return view;
  }

 private:
  TensorView view_;
  std::vector<std::byte> bytes_;
};

inline double value_at(const TensorView& view, Index i, Index j = 0, Index k = 0) {
  if (view.dtype == DType::kFloat32) return read<float>(view.at(i, j, k));
  const auto bits = read<std::uint16_t>(view.at(i, j, k));
  if (view.dtype == DType::kBFloat16) return std::bit_cast<float>(std::uint32_t{bits} << 16);
  const int exponent = bits >> 10 & 31;
  if (exponent == 31) return NAN;
  const double size =
      std::ldexp((bits & 1023) + (exponent > 0 ? 1024 : 0), std::max(exponent, 1) - 25);
  return (bits & 0x8000) != 0 ? -size : size;
}

inline TensorView indices(const std::vector<Index>& values) {
  return TensorView::dense(values.data(), DType::kInt64, {std::ssize(values)});
}

/// An executor that starts a thread for each task.
inline void on_new_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) threads.emplace_back(body, i);
}

inline Context on_threads(int threads) {
  return {.threads = threads, .executor = cpu::openmp_threads() > 0 ? Executor() : on_new_threads};
}

/// Runs an operator in a workspace of exactly the size asked for, misaligned and full of NaN.
template <typename Args>
void run(void (*op)(const Args&, const Context&), const Args& args,
         Context context = on_threads(3)) {
  std::vector<std::byte> workspace(workspace_size(args, context) + 1, std::byte{0xFF});
  context.workspace = std::span(workspace).subspan(1);
  op(args, context);
}

/// Runs a test for each instruction set and dtype.
class KernelTest : public testing::TestWithParam<std::tuple<InstructionSet, DType>> {
 protected:
  void SetUp() override {
    const InstructionSet& set = std::get<0>(GetParam());
    if (!set.supported) GTEST_SKIP() << "this processor lacks " << set.features;
    select_isa(set.name);
    ASSERT_EQ(active_isa(), set.name);
  }

  [[nodiscard]] static DType dtype() { return std::get<1>(GetParam()); }

  [[nodiscard]] static double epsilon() {
    if (dtype() == DType::kFloat32) return 2e-5;
    return dtype() == DType::kBFloat16 ? 0x1p-7 : 0x1p-10;
  }

  Tensor random(std::initializer_list<Index> shape) {
    return Tensor::random(dtype(), shape, ++seed_);
  }

 private:
  unsigned seed_ = 0;
};

inline auto all_kernels() {
  return testing::Combine(testing::ValuesIn(instruction_sets()),
                          testing::Values(DType::kFloat32, DType::kBFloat16, DType::kFloat16));
}

inline std::string kernel_name(const testing::TestParamInfo<KernelTest::ParamType>& info) {
  return std::get<0>(info.param).name + "_" + std::string(name_of(std::get<1>(info.param)));
}

}  // namespace latenta::test
