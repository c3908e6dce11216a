// The tensors of a small call with made-up inputs, on which a kernel is compared with another.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "core/index.hpp"
#include "core/kernel_table.hpp"

namespace latenta {

/// The sizes that fill the tiles of the kernel under test.
struct SampleExtent {
  struct OfAttention {
    Index rows = 16;
    Index depth = 272;  ///< Of a key with its rope channels
    Index width = 160;  ///< Of the values
    Index keys = 393;   ///< Of the longest sequence
  };

  Index rows = 16;  ///< These two are a product's.
  Index depth = 272;
  OfAttention attention{};
};

/// Two samples that are built by the same calls hold the same inputs.
class Sample {
 public:
  using Allocate = std::function<std::byte*(Index bytes)>;
  using Sizes = std::initializer_list<Index>;
  using Optional = std::optional<TensorView>;

  /// This one has no memory, and only records the form of a call.
  Sample() = default;
  /// Its tensors are on the heap, unless `allocate` gives other memory that the host can write.
  explicit Sample(const SampleExtent& extent, Allocate allocate = nullptr);

  [[nodiscard]] const SampleExtent& extent() const { return extent_; }
  [[nodiscard]] bool has_memory() const { return has_memory_; }

  /// All that the sample took from the real call: dtypes, options and layouts, but no sizes.
  [[nodiscard]] const std::string& form() const { return form_; }

  /// Adds a property of the real call to the form.
  template <typename T>
  T note(T value) {
    form_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return value;
  }

  template <typename T>
  bool has(const std::optional<T>& option) {
    return note(option.has_value());
  }

  /// Random numbers of either sign, from 2^(power - 2) to 2^power. 8-bit codes are about 100.
  TensorView values(DType dtype, Sizes shape, int power = 0);
  /// The same, in the dtype of `like`, if that is given.
  Optional values(const Optional& like, Sizes shape, int power = 0);
  /// The same, positive and in float32.
  TensorView scales(Sizes shape, int power);
  Optional scales(const Optional& like, Sizes shape, int power);

  /// Entry i, in row-major order, is `entry(i)`.
  template <typename Entry>
  TensorView indices(DType dtype, Sizes shape, const Entry& entry) {
    const TensorView view = blank(dtype, shape);
    for (Index i = 0; has_memory_ && i < view.size(); ++i) set(view, i, entry(i));
    return view;
  }

  template <typename Entry>
  Optional indices(const Optional& like, Sizes shape, const Entry& entry) {
    return has(like) && like ? Optional(indices(like->dtype, shape, entry)) : std::nullopt;
  }

  TensorView list(DType dtype, Sizes entries);
  Optional list(const Optional& like, Sizes entries);

  /// A tensor that is compared. What a kernel leaves unwritten is NaN, or an unlikely integer.
  TensorView result(DType dtype, Sizes shape);
  Optional result(const Optional& like, Sizes shape);
  /// An input that the kernel changes, and that is compared too.
  TensorView changed(const TensorView& input);

  /// For a call that rounds on its way: results may differ by this further share of a row's
  /// largest.
  void allow(double share);

  /// Runs a kernel with a workspace in the sample's memory.
  template <typename Args>
  void run(const Kernel<Args>& kernel, const Args& args, Launch launch) {
    if (kernel.workspace_size != nullptr)
      launch.workspace = memory(static_cast<Index>(kernel.workspace_size(args, launch)));
    kernel.run(args, launch);
  }

  /// The same, for a CPU kernel, on one thread.
  template <typename Args>
  void run(const Kernel<Args>& kernel, const Args& args) {
    const Context context;
    run(kernel, args, {"self-check", &context, 1, 0, nullptr});
  }

  /// Whether all results are those of `expected`, within the error bounds of both.
  [[nodiscard]] bool agrees_with(const Sample& expected) const;

 private:
  /// Filled with zeros.
  std::byte* memory(Index bytes);
  TensorView blank(DType dtype, Sizes shape);
  static void set(const TensorView& indices, Index i, Index value);

  SampleExtent extent_;
  bool has_memory_ = false;
  Allocate allocate_;
  std::vector<std::vector<std::byte>> owned_;
  std::vector<TensorView> results_;
  std::string form_;
  std::uint32_t seed_ = 1;
  double slack_ = 0;
};

/// The error bound of a result, as a share of its row's largest magnitude.
double error_bound(DType dtype);

}  // namespace latenta
