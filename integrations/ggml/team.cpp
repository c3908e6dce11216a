#include "team.hpp"

namespace latenta_ggml {

void* Buffer::take(std::size_t bytes) {
  constexpr std::size_t kCacheLine = 64;
  if (bytes + kCacheLine > capacity_) {
    memory_.reset();
    capacity_ = 0;
    memory_ = std::make_unique_for_overwrite<std::byte[]>(bytes + kCacheLine);
    capacity_ = bytes + kCacheLine;
  }
  void* start = memory_.get();
  std::size_t space = capacity_;
  return std::align(kCacheLine, bytes, start, space);
}

bool Team::run(const ggml_compute_params& params, const std::function<bool()>& body) {
  if (params.ith != 0) {
    for (barrier_(params.threadpool); job_.task != nullptr; barrier_(params.threadpool)) {
      if (params.ith < job_.tasks) job_.task(job_.data, params.ith);
      barrier_(params.threadpool);
    }
    return result_;
  }
  pool_ = params.threadpool;
  context_ = initialised(latenta_context_init);
  context_.threads = params.nth;
  context_.executor_user = this;
  context_.executor = [](void* self, int tasks, latenta_task task, void* data) {
    static_cast<Team*>(self)->execute({tasks, task, data});
  };
  // ggml sizes its own work buffer before the mask is read, when only a loose bound is known.
  context_.allocate = [](void* /*user*/, std::size_t bytes) {
    thread_local Buffer workspace;
    return workspace.take(bytes);
  };
  result_ = body();
  job_ = {};
  barrier_(pool_);
  return result_;
}

void Team::execute(const Job& job) {
  job_ = job;
  barrier_(pool_);
  if (job.tasks > 0) job.task(job.data, 0);
  barrier_(pool_);
}

}  // namespace latenta_ggml
