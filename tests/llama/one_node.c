// Prints the exact result of one attention node. It needs only ggml, of any recent commit.

#include <ggml-backend.h>
#include <ggml.h>
#include <stdio.h>

static struct ggml_tensor* filled(struct ggml_context* context, int rows, int heads) {
  static unsigned state = 1;
  struct ggml_tensor* tensor = ggml_new_tensor_3d(context, GGML_TYPE_F32, 64, rows, heads);
  for (int64_t index = 0; index < ggml_nelements(tensor); ++index) {
    state = (state * 1664525U) + 1013904223U;
    ggml_get_data_f32(tensor)[index] = ((float)(state >> 16U) / 32768) - 1;
  }
  return tensor;
}

int main(void) {
  ggml_backend_load_all();
  const struct ggml_init_params memory = {.mem_size = (size_t)16 * 1024 * 1024};
  struct ggml_context* context = ggml_init(memory);
  struct ggml_tensor* q = filled(context, 4, 8);
  struct ggml_tensor* k = ggml_cast(context, filled(context, 256, 2), GGML_TYPE_F16);
  struct ggml_tensor* v = ggml_cast(context, filled(context, 256, 2), GGML_TYPE_F16);
  struct ggml_tensor* out = ggml_flash_attn_ext(context, q, k, v, NULL, 0.125F, 0, 0);
  struct ggml_cgraph* graph = ggml_new_graph(context);
  ggml_build_forward_expand(graph, out);

  ggml_backend_t cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
  if (!cpu || ggml_backend_graph_compute(cpu, graph) != GGML_STATUS_SUCCESS) return 1;
  for (int64_t index = 0; index < ggml_nelements(out); ++index) {
    printf("%.9g\n", ggml_get_data_f32(out)[index]);
  }
  ggml_backend_free(cpu);
  ggml_free(context);
  return 0;
}
