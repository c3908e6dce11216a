// These share work among the threads of team.hpp.
#pragma once

#include <atomic>
#include <optional>

#include "core/index.hpp"
#include "cpu/threads/team.hpp"

namespace latenta::cpu {

/// Returns all threads or one, because a team of any other size would make OpenMP end and restart
/// threads. `work` counts multiply-adds or bytes. Below 2^17, waking the team costs more than it
/// saves.
inline int threads_for(double work, int threads) { return work < (1 << 17) ? 1 : threads; }

/// Runs body(thread) for each thread number below `threads`. No call may wait for another.
template <typename Function>
void parallel(int threads, const Function& body) {
  if (threads == 1) return body(0);
  run_on_threads(threads, ThreadBody::of(body));
}

/// Does the same, and after all of those calls, runs then(thread) likewise.
template <typename First, typename Second>
void parallel(int threads, const First& body, const Second& then) {
  if (threads > 1) return run_on_threads(threads, ThreadBody::of(body), ThreadBody::of(then));
  body(0);
  then(0);
}

constexpr Range share_of(Index count, Index thread, Index threads) {
  return {count * thread / threads, count * (thread + 1) / threads};
}

/// Runs body(i, thread) for i in [0, count), each thread taking one stretch.
template <typename Function>
void parallel_for(Index count, int threads, const Function& body) {
  if (threads == 1 || count == 1) {
    for (Index i = 0; i < count; ++i) body(i, 0);
    return;
  }
  parallel(threads, [&](int thread) {
    const Range own = share_of(count, thread, threads);
    for (Index i = own.begin; i < own.end; ++i) body(i, thread);
  });
}

/// Hands out 0, 1, 2, ... to whichever thread asks next.
class alignas(64) Tickets {
 public:
  Index take() { return next_.fetch_add(1, std::memory_order_relaxed); }

 private:
  std::atomic<Index> next_{0};
};

/// Gives each thread an even stretch of tasks, which is the same at every call. The thread then
/// reads weights in order, and reads those that it touched first, which are stored on its NUMA
/// node. Any thread may take from any share.
class TaskShares {
 public:
  struct alignas(64) Cursor {
    Index next;
    Index end;
  };

  TaskShares() = default;
  [[gnu::always_inline]] TaskShares(Cursor* cursors, Index tasks, int threads)
      : cursors_(cursors), threads_(threads) {
    for (int thread = 0; thread < threads; ++thread) {
      const Range own = share_of(tasks, thread, threads);
      cursors[thread] = {own.begin, own.end};
    }
  }

  [[nodiscard]] int threads() const { return threads_; }

  [[nodiscard, gnu::always_inline]] std::optional<Index> peek(int owner) const {
    const Index next = std::atomic_ref(cursors_[owner].next).load(std::memory_order_relaxed);
    return next < cursors_[owner].end ? std::optional(next) : std::nullopt;
  }

  [[nodiscard, gnu::always_inline]] std::optional<Index> take(int owner) const {
    if (!peek(owner)) return std::nullopt;
    const Index next =
        std::atomic_ref(cursors_[owner].next).fetch_add(1, std::memory_order_relaxed);
    return next < cursors_[owner].end ? std::optional(next) : std::nullopt;
  }

 private:
  Cursor* cursors_ = nullptr;
  int threads_ = 0;
};

}  // namespace latenta::cpu
