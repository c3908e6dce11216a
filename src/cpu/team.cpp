#include "cpu/team.hpp"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>

#include "core/arena.hpp"
#include "cpu/parallel.hpp"

namespace latenta::cpu {
namespace {

/// The most that a thread fetches ahead, which its L2 holds beside a stage's scratch memory; and
/// how much between two looks at whether the wait is over.
constexpr Index kMostAhead = Index{256} << 10;
constexpr Index kBetweenLooks = 1024;

class Team {
 public:
  Team(int threads, std::span<const Upcoming> weights) : threads_(threads), weights_(weights) {}

  [[nodiscard]] int threads() const { return threads_; }

  /// On every thread but the first, until that dismisses them.
  void serve(int thread) {
    for (Index stage = 1;; ++stage) {
      wait_for_team();
      if (body_.call == nullptr) return;
      const Upcoming next = next_;
      body_.call(body_.self, thread);
      finished_.fetch_add(1, std::memory_order_release);
      fetch_ahead(next, thread, [&] { return begun_.load(std::memory_order_relaxed) > stage; });
    }
  }

  void run(ThreadBody body) {
    const Index all = begin(body) * (omp_get_num_threads() - 1);
    const auto is_over = [&] { return finished_.load(std::memory_order_acquire) == all; };
    body.call(body.self, 0);
    fetch_ahead(next_, 0, is_over);
    for (int looks = 0; !is_over(); ++looks) {
      if (looks > 4096) std::this_thread::yield();  // The thread that is late may need this core.
    }
  }

  void dismiss() { begin({}); }

  void announce(const void* first) {
    const auto found = std::ranges::find(weights_, first, &Upcoming::first);
    if (found != weights_.end()) weights_ = {found + 1, weights_.end()};
  }

 private:
  /// Returns how many stages have begun.
  Index begin(ThreadBody body) {
    body_ = body;
    next_ = weights_.empty() ? Upcoming{} : weights_.front();
    const Index begun = begun_.fetch_add(1, std::memory_order_relaxed) + 1;
    wait_for_team();
    return begun;
  }

  template <typename IsOver>
  static void fetch_ahead(const Upcoming& weights, int thread, const IsOver& is_over) {
    const Range runs = share_of(weights.count, thread, omp_get_num_threads());
    for (Index run = runs.begin, fetched = 0; run < runs.end; ++run) {
      for (Index at = 0; at < weights.bytes; at += kCacheLine, fetched += kCacheLine) {
        if (fetched % kBetweenLooks == 0 && (fetched == kMostAhead || is_over())) return;
        __builtin_prefetch(weights.first + run * weights.stride + at, 0, 2);
      }
    }
  }

  int threads_;
  std::span<const Upcoming> weights_;  ///< That are still to come
  ThreadBody body_{};
  Upcoming next_;
  alignas(kCacheLine) std::atomic<Index> begun_{0};
  alignas(kCacheLine) std::atomic<Index> finished_{0};
};

/// Set only while this thread is within `hold_threads`.
thread_local Team* held = nullptr;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

}  // namespace

Upcoming upcoming(const TensorView& matrix, Index rows, Range used) {
  if (matrix.size() == 0 || rows == 0 || matrix.strides[0] != matrix.shape[1]) return {};
  const Index row = matrix.shape[1] * size_of(matrix.dtype);
  return {matrix.at(used.begin), matrix.shape[0] / rows, rows * row, used.size() * row};
}

void run_on_threads(int threads, ThreadBody body) {
  if (held != nullptr && held->threads() == threads) return held->run(body);
#pragma omp parallel num_threads(threads)
  body.call(body.self, omp_get_thread_num());
}

void hold_threads(int threads, std::span<const Upcoming> weights, ThreadBody stages) {
  if (held != nullptr || threads == 1) return stages.call(stages.self, 0);
  Team team(threads, weights);
  std::exception_ptr thrown;
#pragma omp parallel num_threads(threads)
  if (const int thread = omp_get_thread_num(); thread > 0) {
    team.serve(thread);
  } else {
    held = &team;
    try {
      stages.call(stages.self, 0);
    } catch (...) {  // It must not leave the region.
      thrown = std::current_exception();
    }
    held = nullptr;
    team.dismiss();
  }
  if (thrown) std::rethrow_exception(thrown);
}

void announce_weights(const void* first) {
  if (held != nullptr) held->announce(first);
}

}  // namespace latenta::cpu
