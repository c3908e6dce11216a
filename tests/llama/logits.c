// Prints a model's logits for a fixed text, with llama.cpp's default settings.
//
// Usage: logits MODEL f16|q8_0 SEQUENCES unified|separate TOKENS...
// Each TOKENS is one batch, which appends that many tokens to every sequence.

#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int number(const char* text) { return (int)strtol(text, NULL, 10); }

int main(int argc, char** argv) {
  if (argc < 6) return 2;
  ggml_backend_load_all();
  struct llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
  if (!model) return 1;
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  const int sequences = number(argv[3]);

  struct llama_context_params settings = llama_context_default_params();
  settings.type_k = settings.type_v = strcmp(argv[2], "q8_0") ? GGML_TYPE_F16 : GGML_TYPE_Q8_0;
  settings.n_ctx = 1024 * sequences;
  settings.n_seq_max = sequences;
  settings.kv_unified = strcmp(argv[4], "unified") == 0;
  settings.n_threads = settings.n_threads_batch = 2;
  struct llama_context* context = llama_init_from_model(model, settings);
  if (!context) return 1;

  struct llama_batch_ext* batch = llama_batch_ext_init(context);
  unsigned state = 1;
  llama_pos position = 0;
  for (int argument = 5; argument < argc; ++argument) {
    const int tokens = number(argv[argument]);
    llama_batch_ext_clear(batch);
    for (int token = 0; token < tokens; ++token, ++position) {
      for (int sequence = 0; sequence < sequences; ++sequence) {
        state = (state * 1664525U) + 1013904223U;
        const int id = (int)(state >> 8U) % vocabulary;
        const int index = llama_batch_ext_add_token(batch, sequence, id);
        llama_batch_ext_set_pos(batch, index, &position);
        llama_batch_ext_set_output_logits(batch, index, true);
      }
    }
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch)) return 1;
    for (int index = 0; index < tokens * sequences; ++index) {
      const float* logits = llama_get_logits_ith(context, index);
      for (int id = 0; id < vocabulary; ++id) printf("%.9g ", logits[id]);
      printf("\n");
    }
  }
  llama_batch_ext_free(batch);
  llama_free(context);
  llama_model_free(model);
  return 0;
}
