// Computes a small graph with the plug-in and with ggml's reference code, and prints the largest
// difference as a share of the largest result.
//
//   graphs GRAPH MASK CACHE QUERIES
#include <ggml-backend.h>
#include <ggml.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The expanded form takes these heads in two passes, and these keys in two chunks.
enum { KEYS = 1200, STREAMS = 2, HEADS = 10, LATENT = 64, WIDTH = 32 };

typedef struct ggml_tensor Tensor;

static struct ggml_context* context;
static const char* graph_name;
static int queries;
static Tensor* mask;
static Tensor* kv_rows;
static Tensor* side_result;  // A result from within the pattern of MLA, if the graph has one

static bool has(const char* word) { return strstr(graph_name, word) != NULL; }

static float uniform(void) { return 2 * ((float)rand() / (float)RAND_MAX) - 1; }

static bool sees(const char* kind, int stream, int query, int key) {
  const int newest = KEYS - 20 * stream - queries + query;
  if (!strcmp(kind, "window")) return key <= newest && key > newest - 50;
  if (!strcmp(kind, "blocks")) return key / 300 == 3 * query / queries + stream;
  if (!strcmp(kind, "chats")) return key <= newest && key / 7 % 2 == (2 * query < queries);
  if (!strcmp(kind, "server")) return query < 3 ? key % 9 == query : key <= newest && key % 9 > 2;
  if (!strcmp(kind, "scattered")) return key * 7 % KEYS <= newest - 40 && key % 5 != 0;
  if (!strcmp(kind, "sparse")) return rand() % 20 == 0;
  if (!strcmp(kind, "dense")) return rand() % 20 != 0;
  if (!strcmp(kind, "empty")) return key <= newest && query % 4 != 0;
  return key <= newest;
}

static void fill(Tensor* tensor, const char* kind) {
  const int64_t count = ggml_nelements(tensor);
  float* values = malloc(count * sizeof *values);
  void* stored = malloc(ggml_nbytes(tensor));
  for (int64_t i = 0; i < count; ++i) values[i] = uniform();
  for (int i = 0; tensor == mask && i < count; ++i) {
    if (strcmp(kind, "finite") != 0) values[i] = 0;
    if (!sees(kind, i / KEYS / queries, i / KEYS % queries, i % KEYS)) values[i] = -INFINITY;
  }
  for (int i = 0; tensor == kv_rows && i < count; ++i)
    ((int32_t*)stored)[i] = has("padded") && i % 9 == 0 ? -1 : (i * 11 + i / KEYS) % KEYS;
  if (tensor != kv_rows) {
    ggml_quantize_chunk(tensor->type, values, stored, 0, ggml_nrows(tensor), tensor->ne[0], NULL);
  }
  ggml_backend_tensor_set(tensor, stored, 0, ggml_nbytes(tensor));
  free(values);
  free(stored);
}

static Tensor* floats(int64_t a, int64_t b, int64_t c, int64_t d) {
  return ggml_new_tensor_4d(context, GGML_TYPE_F32, a, b, c, d);
}

static Tensor* swapped(Tensor* tensor) { return ggml_permute(context, tensor, 0, 2, 1, 3); }

static Tensor* grouped_attention(enum ggml_type cache) {
  if (has("rows")) kv_rows = ggml_new_tensor_2d(context, GGML_TYPE_I32, KEYS, STREAMS);
  Tensor* q = swapped(floats(WIDTH, HEADS, queries, STREAMS));
  Tensor* k = swapped(ggml_new_tensor_4d(context, cache, WIDTH, 2, KEYS, kv_rows ? 1 : STREAMS));
  Tensor* v = swapped(ggml_dup_tensor(context, k->src[0]));
  return kv_rows ? ggml_flash_attn_ext_rows(context, q, k, v, mask, kv_rows, 0.5F, 0, 0)
                 : ggml_flash_attn_ext(context, q, k, v, mask, 0.5F, 0, 0);
}

static Tensor* indexer(enum ggml_type cache) {
  return ggml_lightning_indexer(context, floats(WIDTH, HEADS, queries, STREAMS),
                                ggml_new_tensor_4d(context, cache, WIDTH, 1, KEYS, STREAMS),
                                floats(HEADS, queries, 1, STREAMS), mask);
}

static Tensor* absorbed_mla(enum ggml_type cache) {
  const int tokens = queries * STREAMS;
  Tensor* q_nope = swapped(floats(WIDTH, HEADS, tokens, 1));
  Tensor* absorbed = ggml_mul_mat(context, floats(WIDTH, LATENT, HEADS, 1), q_nope);
  Tensor* q = swapped(absorbed);
  if (!has("nope")) q = ggml_concat(context, q, floats(WIDTH, HEADS, tokens, 1), 0);
  if (has("temperature")) q = ggml_mul(context, q, floats(1, 1, tokens, 1));
  if (has("channels")) q = ggml_mul(context, q, floats(q->ne[0], 1, 1, 1));
  q = swapped(ggml_view_4d(context, q, q->ne[0], HEADS, queries, STREAMS, q->nb[1], q->nb[2],
                           queries * q->nb[2], 0));
  Tensor* k = ggml_new_tensor_4d(context, cache, q->ne[0], KEYS, 1, STREAMS);
  Tensor* v = ggml_view_4d(context, k, LATENT, KEYS, 1, STREAMS, k->nb[1], k->nb[2], k->nb[3], 0);
  Tensor* attention = ggml_flash_attn_ext(context, q, k, v, mask, 0.2F, 0, has("cap") ? 2 : 0);
  if (has("sinks")) ggml_flash_attn_ext_add_sinks(attention, floats(HEADS, 1, 1, 1));
  if (has("output")) ggml_set_output(side_result = attention);
  if (has("reader")) side_result = ggml_cont(context, absorbed);
  Tensor* values = ggml_mul_mat(context, floats(LATENT, WIDTH, HEADS, 1), swapped(attention));
  return has("last") ? values : ggml_cont(context, swapped(values));
}

static float* copy_of(const Tensor* tensor) {
  float* values = malloc(ggml_nbytes(tensor));
  ggml_backend_tensor_get(tensor, values, 0, ggml_nbytes(tensor));
  return values;
}

// Asks for the result of the first product, as llama-imatrix does, which ends a run there.
static bool watch(Tensor* node, bool is_asking, void* unused) {
  (void)unused;
  return !is_asking || (node->op == GGML_OP_MUL_MAT && node->ne[0] == LATENT);
}

int main(int count, char** arguments) {
  if (count != 5) return 2;
  graph_name = arguments[1];
  queries = (int)strtol(arguments[4], NULL, 10);
  enum ggml_type cache = GGML_TYPE_F32;
  while (strcmp(ggml_type_name(cache), arguments[3]) != 0) ++cache;

  // Some of llama.cpp's programs load their back ends twice.
  ggml_backend_load_all();
  ggml_backend_load_all();
  if (has("unloaded")) ggml_backend_unload(ggml_backend_reg_by_name("latenta"));
  ggml_backend_t cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
  ggml_backend_reg_t functions = ggml_backend_dev_backend_reg(ggml_backend_get_device(cpu));
  void (*use_reference)(ggml_backend_t, bool) = NULL;
  *(void**)&use_reference =
      ggml_backend_reg_get_proc_address(functions, "ggml_backend_cpu_set_use_ref");

  context = ggml_init((struct ggml_init_params){.mem_size = 1 << 20, .no_alloc = true});
  mask = ggml_new_tensor_4d(context, GGML_TYPE_F16, KEYS, queries, 1, STREAMS);
  Tensor* result = (has("mla")       ? absorbed_mla
                    : has("indexer") ? indexer
                                     : grouped_attention)(cache);
  struct ggml_cgraph* graph = ggml_new_graph(context);
  ggml_build_forward_expand(graph, result);
  if (side_result) ggml_build_forward_expand(graph, result = side_result);
  ggml_backend_alloc_ctx_tensors(context, cpu);
  for (Tensor* x = ggml_get_first_tensor(context); x; x = ggml_get_next_tensor(context, x)) {
    if (x->op == GGML_OP_NONE) fill(x, "causal");
  }

  ggml_backend_sched_t runs =
      ggml_backend_sched_new(&cpu, NULL, 1, GGML_DEFAULT_GRAPH_SIZE, false, false);
  if (has("watched")) ggml_backend_sched_set_eval_callback(runs, watch, NULL);

  // The first run has another mask in the same tensor, which the plug-in must forget.
  ggml_backend_sched_graph_compute(runs, graph);
  fill(mask, arguments[2]);
  ggml_backend_sched_graph_compute(runs, graph);
  float* ours = copy_of(result);
  use_reference(cpu, true);
  ggml_backend_sched_graph_compute(runs, graph);
  float* expected = copy_of(result);

  float largest = 0;
  float error = 0;
  for (int64_t i = 0; i < ggml_nelements(result); ++i) {
    if (isfinite(expected[i])) largest = fmaxf(largest, fabsf(expected[i]));
    const float difference = ours[i] == expected[i] ? 0 : fabsf(ours[i] - expected[i]);
    error = isnan(difference) ? INFINITY : fmaxf(error, difference);
  }
  printf("%g\n", error / largest);
  free(ours);
  free(expected);
  return 0;
}
