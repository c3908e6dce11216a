// A small thread pool, which stands for the one that an engine already has.
#ifndef POOL_H
#define POOL_H

#include <latenta/latenta.h>
#include <pthread.h>

enum { POOL_WORKERS = 3 };

struct Pool {
  pthread_t workers[POOL_WORKERS];
  pthread_mutex_t lock;  // It guards all members below.
  pthread_cond_t
      changed;  // It is signalled when tasks arrive, when the last ends, and on stopping.
  latenta_task task;
  void* task_data;
  int32_t count;
  int32_t started;
  int32_t finished;
  int64_t total;  // The tasks that the pool has ever run
  bool stopping;
};

/// Returns false if it cannot start its threads.
bool pool_start(struct Pool* pool);
void pool_stop(struct Pool* pool);

/// An executor for `latenta_context`, whose `user` is the pool. The calling thread works too.
void pool_run(void* user, int32_t count, latenta_task task, void* task_data);

#endif  // POOL_H
