#include "cpu/threads/openmp.hpp"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>

#include "core/arena.hpp"
#include "cpu/threads/parallel.hpp"

namespace latenta::cpu {
namespace {

/// A thread prefetches at most this many bytes, which its L2 holds beside a stage's scratch memory.
constexpr Index kMostAhead = Index{256} << 10;
/// It checks whether its wait is over each time that it has prefetched this many.
constexpr Index kBetweenLooks = 1024;

void wait_for_team() {
#pragma omp barrier
}

/// Runs one thread's part of `run_on_threads`. OpenMP may have given fewer threads than it was
/// asked for.
void run_share(int threads, ThreadBody body, ThreadBody then) {
  const auto share = [threads](ThreadBody each) {
    for (int thread = omp_get_thread_num(); thread < threads; thread += omp_get_num_threads())
      each.call(each.self, thread);
  };
  share(body);
  if (then.call == nullptr) return;
  wait_for_team();
  share(then);
}

class Team {
 public:
  Team(int threads, std::span<const Upcoming> weights) : threads_(threads), weights_(weights) {}

  [[nodiscard]] int threads() const { return threads_; }

  /// This runs on every thread but the first, until the first dismisses them.
  void serve(int thread) {
    for (Index stage = 1;; ++stage) {
      wait_for_team();
      if (body_.call == nullptr) return;
      const Upcoming next = next_;
      run_share(threads_, body_, then_);
      finished_.fetch_add(1, std::memory_order_release);
      fetch_ahead(next, thread, [&] { return begun_.load(std::memory_order_relaxed) > stage; });
    }
  }

  void run(ThreadBody body, ThreadBody then) {
    const Index all = begin(body, then) * (omp_get_num_threads() - 1);
    const auto is_over = [&] { return finished_.load(std::memory_order_acquire) == all; };
    run_share(threads_, body, then);
    fetch_ahead(next_, 0, is_over);
    for (int looks = 0; !is_over(); ++looks) {
      if (looks > 4096) std::this_thread::yield();  // The thread that is late may need this core.
    }
  }

  void dismiss() { begin({}, {}); }

  void announce(const void* first) {
    const auto found = std::ranges::find(weights_, first, &Upcoming::first);
    if (found != weights_.end()) weights_ = {found + 1, weights_.end()};
  }

 private:
  /// Returns how many stages have begun.
  Index begin(ThreadBody body, ThreadBody then) {
    body_ = body;
    then_ = then;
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
  std::span<const Upcoming> weights_;  ///< Those that are still to be read
  ThreadBody body_;
  ThreadBody then_;
  Upcoming next_;
  alignas(kCacheLine) std::atomic<Index> begun_{0};
  alignas(kCacheLine) std::atomic<Index> finished_{0};
};

/// This is set only while the thread is within `hold_openmp`.
thread_local Team* held = nullptr;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

}  // namespace

int openmp_threads() { return omp_get_max_threads(); }

void run_on_openmp(int threads, ThreadBody body, ThreadBody then) {
  if (held != nullptr && held->threads() == threads) return held->run(body, then);
#pragma omp parallel num_threads(threads)
  run_share(threads, body, then);
}

void hold_openmp(int threads, std::span<const Upcoming> weights, ThreadBody stages) {
  if (held != nullptr) return stages.call(stages.self, 0);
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
