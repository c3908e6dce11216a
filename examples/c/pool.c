#include "pool.h"

#include <string.h>

/// Runs the next task, or waits for a change if there is none. The caller holds the lock.
static void work_or_wait(struct Pool* pool) {
  if (pool->started == pool->count) {
    pthread_cond_wait(&pool->changed, &pool->lock);
    return;
  }
  const int32_t index = pool->started++;
  pthread_mutex_unlock(&pool->lock);
  pool->task(pool->task_data, index);
  pthread_mutex_lock(&pool->lock);
  ++pool->total;
  if (++pool->finished == pool->count) pthread_cond_broadcast(&pool->changed);
}

static void* worker(void* user) {
  struct Pool* pool = user;
  pthread_mutex_lock(&pool->lock);
  while (!pool->stopping) work_or_wait(pool);
  pthread_mutex_unlock(&pool->lock);
  return NULL;
}

bool pool_start(struct Pool* pool) {
  memset(pool, 0, sizeof *pool);
  pthread_mutex_init(&pool->lock, NULL);
  pthread_cond_init(&pool->changed, NULL);
  for (int i = 0; i < POOL_WORKERS; ++i) {
    if (pthread_create(&pool->workers[i], NULL, worker, pool) != 0) return false;
  }
  return true;
}

void pool_stop(struct Pool* pool) {
  pthread_mutex_lock(&pool->lock);
  pool->stopping = true;
  pthread_cond_broadcast(&pool->changed);
  pthread_mutex_unlock(&pool->lock);
  for (int i = 0; i < POOL_WORKERS; ++i) pthread_join(pool->workers[i], NULL);
  pthread_cond_destroy(&pool->changed);
  pthread_mutex_destroy(&pool->lock);
}

void pool_run(void* user, int32_t count, latenta_task task, void* task_data) {
  struct Pool* pool = user;
  pthread_mutex_lock(&pool->lock);
  pool->task = task;
  pool->task_data = task_data;
  pool->count = count;
  pool->started = pool->finished = 0;
  pthread_cond_broadcast(&pool->changed);
  while (pool->finished < count) work_or_wait(pool);
  pthread_mutex_unlock(&pool->lock);
}
