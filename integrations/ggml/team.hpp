// Lends ggml's threads to latenta. Thread 0 makes the calls, and the others run their tasks.
#pragma once

#include <ggml-cpu/traits.h>

#include <cstddef>
#include <functional>
#include <memory>

#include "rows.hpp"

namespace latenta_ggml {

/// Scratch memory that grows, and is not initialised.
class Buffer {
 public:
  /// The result is aligned to a cache line, and is valid until the next call.
  void* take(std::size_t bytes);

 private:
  std::unique_ptr<std::byte[]> memory_;
  std::size_t capacity_ = 0;
};

/// The threads that compute one node. They all share one Team.
class Team {
 public:
  using Barrier = void (*)(ggml_threadpool*);

  explicit Team(Barrier barrier) : barrier_(barrier) {}

  /// All threads call this. Thread 0 runs `body`, and all of them return its result.
  bool run(const ggml_compute_params& params, const std::function<bool()>& body);

  // The other members are for `body`.

  [[nodiscard]] const latenta_context* context() const { return &context_; }
  [[nodiscard]] int threads() const { return context_.threads; }

  /// Calls `body(item, thread)` for each item, of which each touches about `elements` elements.
  template <typename Body>
  void for_each(Index items, Index elements, const Body& body) {
    // A thread handles this many elements in the time of two barriers.
    constexpr Index kFewElements = Index{1} << 15;
    const int tasks = items > 1 && items * elements > kFewElements ? threads() : 1;
    auto share = [&](int thread) {
      for (Index item = thread; item < items; item += tasks) body(item, thread);
    };
    if (tasks == 1) return share(0);
    execute({tasks, [](void* self, int i) { (*static_cast<decltype(share)*>(self))(i); }, &share});
  }

 private:
  struct Job {
    int tasks = 0;
    latenta_task task = nullptr;  ///< Null tells the other threads that the node is done.
    void* data = nullptr;
  };

  void execute(const Job& job);

  Barrier barrier_;
  ggml_threadpool* pool_ = nullptr;
  latenta_context context_{};
  Job job_;
  bool result_ = false;
};

}  // namespace latenta_ggml
