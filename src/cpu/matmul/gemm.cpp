#include "cpu/matmul/gemm.hpp"

#include <algorithm>
#include <array>
#include <atomic>

#include "cpu/load/rows.hpp"
#include "cpu/matmul/gemm_step.hpp"
#include "cpu/threads/parallel.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// Returns what kWeightOffset has added to each of a token's sums.
std::uint32_t surplus_of(const GemmPath& path, Index token) {
  const Gemm& gemm = *path.gemm;
  if (kWeightOffset == 0 || path.uses_matrix_unit) return 0;
  Vec sums{};
  for (Index i = 0, end = gemm.a.shape[2]; i < end; i += Index{sizeof(Vec)})
    sums = multiply_add<Format::kIntegers>(load_first<Vec>(gemm.a.at(token, 0, i), end - i), Vec{},
                                           sums);
  std::uint32_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += bits_of(sums)[lane];
  return total;
}

/// Converts a row of int32 sums to scaled floats.
void scale_integers(const IntegerScales& scales, Index token, Range columns, std::uint32_t surplus,
                    float* sums) {
  using Signed = std::int32_t __attribute__((vector_size(sizeof(Vec))));
  using Doubles = double __attribute__((vector_size(2 * sizeof(Vec))));
  const auto factor = read<float>(scales.row_scale.at(token));
  for (Index n = columns.begin; n < columns.end; n += kLanes, sums += kLanes) {
    const auto gather = [&](const TensorView& words) {
      const Index count = std::min<Index>(kLanes, columns.end - n);
      if (words.strides[0] == 1) return load_first<Signed>(words.at(n), 4 * count);
      Signed some{};
      for (Index i = 0; i < count; ++i) some[i] = read<std::int32_t>(words.at(n + i));
      return some;
    };
    const auto exact = std::bit_cast<Signed>(load<Bits>(sums) - surplus);
    Vec values = __builtin_convertvector(exact, Vec);
    if (scales.bias) {  // The bias may take a sum past 32 bits.
      values = __builtin_convertvector(__builtin_convertvector(exact, Doubles) +
                                           __builtin_convertvector(gather(*scales.bias), Doubles),
                                       Vec);
    }
    store(sums, values * factor * std::bit_cast<Vec>(gather(scales.column_scale)));
  }
}

/// Applies the scales of packed 8-bit weights that have one for each column.
void scale_columns(const BlockScales& scales, float unit, const GemmTask& task, float* sums) {
  const Index first = task.head * scales.head_rows + task.columns.begin;
  for (Index n = 0; n < task.columns.size(); ++n)
    sums[n] *= read<float>(scales.grid.at(first + n)) * unit;
}

/// One product of a call, as all threads see it.
struct Job {
  GemmPath path;
  GemmPlan plan;
  TaskShares tasks;
  float* partials = nullptr;
  Index* arrived = nullptr;  ///< For each sum that is cut into slices, those that are done
};

class GemmWorker {
 public:
  GemmWorker(const GemmTiles& tiles, int thread)
      : sums_(tiles.sums), steps_(tiles), thread_(thread) {}

  /// A thread takes its own share of each product first, and then the tasks that others have not
  /// begun.
  void run(std::span<const Job> jobs) {
    for (std::size_t j = 0; j < jobs.size(); ++j) {
      while (const auto i = jobs[j].tasks.take(thread_))
        run_task(jobs[j], *i, upcoming(jobs.subspan(j), thread_));
    }
    for (const Job& job : jobs) {
      for (int other = 1; other < job.tasks.threads(); ++other) {
        const int owner = (thread_ + other) % job.tasks.threads();
        while (const auto i = job.tasks.take(owner)) run_task(job, *i, {});
      }
    }
  }

 private:
  static GemmStep step_of(const Job& job, GemmTask task, Index first) {
    const bool accumulate = first > task.depth.begin;
    task.depth = {first, std::min(first + job.path.step, task.depth.end)};
    return {task, &job.path, accumulate};
  }

  /// Returns the first step of the task that `owner` is likely to take next.
  static GemmStep upcoming(std::span<const Job> jobs, int owner) {
    for (const Job& job : jobs) {
      if (const auto i = job.tasks.peek(owner)) {
        const GemmTask task = job.plan.task(*i);
        return step_of(job, task, task.depth.begin);
      }
    }
    return {};
  }

  void run_task(const Job& job, Index i, const GemmStep& following) {
    const GemmTask task = job.plan.task(i);
    if (task.depth.size() == 0)
      std::fill_n(sums_, task.tokens.size() * sums_pitch(task.columns.size()), 0.0F);
    for (Index k = task.depth.begin; k < task.depth.end; k += job.path.step) {
      const bool last = k + job.path.step >= task.depth.end;
      steps_.multiply_step(step_of(job, task, k),
                           last ? following : step_of(job, task, k + job.path.step));
    }
    if (job.plan.slices() == 1 || add_slices(job, i)) finish(job.path, task);
  }

  /// Stores a slice's sums. The thread that finishes the last slice adds them all up, and returns
  /// true.
  [[nodiscard]] bool add_slices(const Job& job, Index i) const {
    const Index size = job.plan.partial_sums();
    const Index slices = job.plan.slices();
    std::copy_n(sums_, size, job.partials + i * size);
    if (std::atomic_ref(job.arrived[i / slices]).fetch_add(1) + 1 < slices) return false;
    const float* first = job.partials + i / slices * slices * size;
    for (Index at = 0; at < size; at += kLanes) {
      Vec sum = load(first + at);
      for (Index slice = 1; slice < slices; ++slice)
        sum = add_sums(job.path.format, sum, load(first + slice * size + at));
      store(sums_ + at, sum);
    }
    return true;
  }

  void finish(const GemmPath& path, const GemmTask& task) const {
    const Gemm& gemm = *path.gemm;
    float* sums = sums_;
    for (Index token = task.tokens.begin; token < task.tokens.end; ++token) {
      if (gemm.integers)
        scale_integers(*gemm.integers, token, task.columns, surplus_of(path, token), sums);
      if (gemm.packed && gemm.b_scales && gemm.b_scales->block_rows == 1)
        scale_columns(*gemm.b_scales, unit_of(gemm.b.dtype), task, sums);
      if (const auto& bias = gemm.bias) {
        if (gemm.round_to_bias) round_row(bias->dtype, task.columns.size(), sums);
        add_row(bias->dtype, bias->at(task.head, task.columns.begin), task.columns.size(), 1, sums);
        if (gemm.round_to_bias) round_row(bias->dtype, task.columns.size(), sums);
      }
      gemm.sink->take({token, task.head, task.columns, sums, thread_});
      sums += sums_pitch(task.columns.size());
    }
  }

  [[maybe_unused]] MatrixUnit unit_;
  float* sums_;
  StepMultiplier steps_;
  int thread_;
};

int workers_for(const GemmShape& shape, int threads) {
  const double work = static_cast<double>(shape.tokens) * static_cast<double>(shape.weights);
  return static_cast<int>(std::clamp<double>(work / (1 << 16), 1, threads));
}

}  // namespace

void StoreSink::take(const GemmRow& row) const {
  store_row(row.sums, row.columns.size(), 1, out_.dtype,
            out_.at(row.token, row.head, row.columns.begin));
}

void StoreSink::expect(Range tokens, Index head, Range columns, PrefetchList& list) const {
  list.add_rows(out_.at(tokens.begin, head, columns.begin), out_.strides[0] * size_of(out_.dtype),
                tokens.size(), columns.size() * size_of(out_.dtype));
}

GemmScratch::GemmScratch(Arena& arena, int threads, const GemmShape& shape)
    : threads_(threads),
      workers_(workers_for(shape, threads)),
      capacity_(shape.packed && workers_ > 1 ? workers_ * kPartialSums : 0),
      tiles_(arena, workers_, shape),
      cursors_(arena.take<TaskShares::Cursor>(kMostGemms * workers_)),
      partials_(arena.take<float>(kMostGemms * capacity_)),
      arrived_(arena.take<Index>(kMostGemms * workers_ * kEnoughTasks)) {}

void GemmScratch::run(std::span<const Gemm> gemms) const {
  double work = 0;
  for (const Gemm& gemm : gemms)
    work += static_cast<double>(gemm.a.shape[0]) * static_cast<double>(gemm.b.size());
  const int workers = threads_for(work, workers_);
  std::array<Job, kMostGemms> jobs;
  for (Index i = 0; i < std::ssize(gemms); ++i) {
    announce_weights(gemms[i].b.data);
    const GemmPath path(gemms[i]);
    const GemmPlan plan(path.extent(), workers, capacity_);
    jobs.at(i) = {path, plan, TaskShares(cursors_ + i * workers, plan.tasks(), workers),
                  partials_ + i * capacity_, arrived_ + i * workers * kEnoughTasks};
  }
  std::fill_n(arrived_, kMostGemms * workers * kEnoughTasks, 0);
  parallel(workers > 1 ? threads_ : 1, [&](int thread) {
    if (thread < workers)
      GemmWorker(tiles_[thread], thread).run(std::span(jobs).first(gemms.size()));
  });
}

}  // namespace latenta::cpu::LATENTA_ISA
