// One decode step of paged attention, with float32 queries over a float16 cache, on the program's
// own threads. It compares the result with plain loops.
#include <latenta/latenta.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "pool.h"

enum { SEQUENCES = 2, HEADS = 8, KV_HEADS = 2, WIDTH = 64, PAGE_SIZE = 256, PAGES = 6 };

static float q[SEQUENCES][HEADS][WIDTH];
static float out[SEQUENCES][HEADS][WIDTH];
static uint16_t keys[PAGES][PAGE_SIZE][KV_HEADS][WIDTH];
static uint16_t values[PAGES][PAGE_SIZE][KV_HEADS][WIDTH];
static const int32_t seq_lens[SEQUENCES] = {1000, 300};
static const int32_t block_table[SEQUENCES][4] = {{4, 0, 5, 2}, {1, 3, -1, -1}};
static const float scale = 0.125F;

static void check(latenta_status status) {
  if (status == LATENTA_OK) return;
  fprintf(stderr, "%s\n", latenta_last_error());
  exit(EXIT_FAILURE);
}

static void attend(struct Pool* pool) {
  const int64_t q_shape[] = {SEQUENCES, HEADS, WIDTH};
  const int64_t cache_shape[] = {PAGES, PAGE_SIZE, KV_HEADS, WIDTH};

  latenta_paged_attention_args args;
  check(latenta_paged_attention_args_init(&args, LATENTA_ABI));
  args.q = latenta_dense(q, LATENTA_DTYPE_FLOAT32, 3, q_shape);
  args.k_cache = latenta_dense(keys, LATENTA_DTYPE_FLOAT16, 4, cache_shape);
  args.v_cache = latenta_dense(values, LATENTA_DTYPE_FLOAT16, 4, cache_shape);
  args.block_table = latenta_dense(block_table, LATENTA_DTYPE_INT32, 2, (int64_t[]){SEQUENCES, 4});
  args.seq_lens = latenta_dense(seq_lens, LATENTA_DTYPE_INT32, 1, (int64_t[]){SEQUENCES});
  args.scale = scale;
  args.out = latenta_dense(out, LATENTA_DTYPE_FLOAT32, 3, q_shape);

  latenta_context context;
  check(latenta_context_init(&context, LATENTA_ABI));
  context.threads = POOL_WORKERS + 1;
  context.executor = pool_run;
  context.executor_user = pool;
  check(latenta_paged_attention_workspace_size(&args, &context, &context.workspace_bytes));
  context.workspace = malloc(context.workspace_bytes);

  check(latenta_paged_attention(&args, &context));
  free(context.workspace);
}

static uint32_t random_bits(void) {
  static uint32_t state = 1;
  state = state * 1664525U + 1013904223U;
  return state >> 16;
}

/// Returns the bits of a float16 of either sign, whose magnitude is in [1/8, 2).
static uint16_t random_half(void) { return (uint16_t)((random_bits() & 0x8FFFU) | 0x3000U); }

static double value_of(uint16_t half) {
  const double magnitude = ldexp(1024 + (half & 1023), (half >> 10 & 31) - 25);
  return half >> 15 ? -magnitude : magnitude;
}

static void fill_inputs(void) {
  for (int d = 0; d < WIDTH; ++d) {
    for (int row = 0; row < SEQUENCES * HEADS; ++row)
      q[row / HEADS][row % HEADS][d] = (float)random_bits() / 8191 - 4;
    for (int slot = 0; slot < PAGES * PAGE_SIZE; ++slot) {
      for (int h = 0; h < KV_HEADS; ++h) {
        keys[slot / PAGE_SIZE][slot % PAGE_SIZE][h][d] = random_half();
        values[slot / PAGE_SIZE][slot % PAGE_SIZE][h][d] = random_half();
      }
    }
  }
}

/// Whether one row of `out` is within float32's error bound. Rounded queries would not be.
static bool is_right(int sequence, int head) {
  const int kv_head = head / (HEADS / KV_HEADS);
  double sums[WIDTH] = {0};
  double total = 0;
  for (int j = 0; j < seq_lens[sequence]; ++j) {
    const int page = block_table[sequence][j / PAGE_SIZE];
    double score = 0;
    for (int d = 0; d < WIDTH; ++d)
      score += q[sequence][head][d] * value_of(keys[page][j % PAGE_SIZE][kv_head][d]);
    const double probability = exp(scale * score);
    total += probability;
    for (int d = 0; d < WIDTH; ++d)
      sums[d] += probability * value_of(values[page][j % PAGE_SIZE][kv_head][d]);
  }
  double largest = 0;
  for (int d = 0; d < WIDTH; ++d) largest = fmax(largest, fabs(sums[d] / total));
  int close = 0;
  for (int d = 0; d < WIDTH; ++d)
    close += fabs(out[sequence][head][d] - sums[d] / total) <= 2e-5 * largest;
  return close == WIDTH;
}

int main(void) {
  struct Pool pool;
  if (!pool_start(&pool)) {
    fprintf(stderr, "The pool could not start its threads\n");
    return EXIT_FAILURE;
  }
  fill_inputs();
  attend(&pool);
  pool_stop(&pool);

  for (int row = 0; row < SEQUENCES * HEADS; ++row) {
    if (is_right(row / HEADS, row % HEADS)) continue;
    fprintf(stderr, "Head %d of sequence %d is wrong\n", row % HEADS, row / HEADS);
    return EXIT_FAILURE;
  }
  const char* isa = NULL;
  check(latenta_active_isa(&isa));
  printf("Paged attention on the %s kernels agrees with plain loops; the pool ran %lld tasks\n",
         isa, (long long)pool.total);
  return EXIT_SUCCESS;
}
