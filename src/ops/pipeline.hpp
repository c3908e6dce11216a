// Several operators as one call, with one workspace and all errors before any write.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "core/arena.hpp"
#include "latenta/context.hpp"
#include "ops/checks/check.hpp"
#include "ops/launch.hpp"

namespace latenta {

/// The same memory as [T, 1, width], which is how `project` takes it.
inline TensorView as_one_head(const TensorView& rows) { return rows.split(1, 1); }

/// The steps of a pipeline are walked twice by the same code. The first time, each operator only
/// checks its shapes and states its scratch memory; the second time, it runs.
class Pipeline {
 public:
  /// Frees, when it ends, the tensors that were taken while it lived.
  class Scope {
   public:
    explicit Scope(Pipeline& pipeline) : pipeline_(pipeline), used_(pipeline.used_) {}
    ~Scope() { pipeline_.used_ = used_; }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    Pipeline& pipeline_;
    Index used_;
  };

  template <typename Steps>
  static std::size_t size_of(const Check& check, const Context& context, const Steps& steps) {
    Pipeline counting(check, context, nullptr);
    steps(counting);
    return static_cast<std::size_t>(counting.peak_ + kCacheLine);
  }

  /// `check_values()` is called once all shapes are known to be sound.
  template <typename Steps, typename CheckValues>
  static void run(const Check& check, const Context& context, const Steps& steps,
                  const CheckValues& check_values) {
    const std::size_t bytes = size_of(check, context, steps);
    check_values();
    if (context.check_only) return;
    std::byte* workspace = workspace_of(check, context, bytes);
    const auto executing = cpu::use_executor_of(context);
    run_checked(check, context, [&](const Context& own) {
      Pipeline running(check, own, Arena(workspace).take<std::byte>(0));
      running.end_ = workspace + bytes;
      steps(running);
    });
  }

  [[nodiscard]] bool is_running() const { return base_ != nullptr; }
  [[nodiscard]] int threads() const { return launch_of(check_, context_).threads; }
  [[nodiscard]] bool is_on_cpu() const { return check_.lead().device == Device::kCpu; }

  /// A dense tensor on the call's device, with any contents.
  TensorView take(DType dtype, std::initializer_list<Index> shape) {
    double bytes = static_cast<double>(latenta::size_of(dtype));
    for (const Index size : shape) bytes *= static_cast<double>(size);
    check_.that(bytes >= 0 && bytes < 0x1p56,
                "the arguments' sizes must need less than 2^56 bytes of scratch memory");
    // While counting, checks ask only that there is an address, and how it is aligned.
    alignas(kCacheLine) static constexpr std::byte kNowhere{};
    TensorView view = TensorView::dense(base_ == nullptr ? &kNowhere : base_ + used_, dtype, shape);
    view.device = check_.lead().device;
    view.device_index = check_.lead().device_index;
    used_ += round_up(view.size() * latenta::size_of(dtype), kCacheLine);
    peak_ = std::max(peak_, used_);
    return view;
  }

  /// A public operator.
  template <typename Args>
  void call(void (*op)(const Args&, const Context&), const std::type_identity_t<Args>& args) {
    if (base_ != nullptr) {
      context_.workspace = {base_ + used_, end_};
      op(args, context_);
    } else if constexpr (requires { workspace_size(args, context_); }) {
      peak_ = std::max(peak_, used_ + static_cast<Index>(workspace_size(args, context_)));
    }
  }

  /// A kernel that needs no workspace, and whose arguments the pipeline has checked or made.
  template <typename Args>
  void call(Entry<Args> entry, const std::type_identity_t<Args>& args) {
    if (base_ != nullptr) (check_.kernels().*entry)->run(args, launch_of(check_, context_));
  }

  /// A kernel that may need a workspace. `on_launch` reports it under the pipeline's own name.
  template <typename Args>
  void launch(Entry<Args> entry, const Args& args) {
    if (base_ != nullptr) {
      context_.workspace = {base_ + used_, end_};
      latenta::launch(check_, entry, args, context_);
    } else {
      peak_ =
          std::max(peak_, used_ + static_cast<Index>(scratch_size(check_, entry, args, context_)));
    }
  }

 private:
  Pipeline(const Check& check, const Context& context, std::byte* base)
      : check_(check), context_(context), base_(base) {
    context_.allocate = nullptr;
  }

  const Check& check_;
  Context context_;
  std::byte* base_;  ///< Null while counting
  std::byte* end_ = nullptr;
  Index used_ = 0;
  Index peak_ = 0;
};

}  // namespace latenta
