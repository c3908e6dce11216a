// latenta._native: tensors in, views out, exceptions translated.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>

#include "cpu/probe.hpp"
#include "latenta/latenta.hpp"
#include "tensor_caster.hpp"

namespace latenta {
namespace {

namespace nb = nanobind;
using Tensor = const TensorView&;
using Optional = const std::optional<TensorView>&;

/// What Python lends to a call: a function from a size to a tensor of bytes and a thread count;
/// for a GPU also a stream, an error flag, and a function that gives cuBLAS's handle and library.
using LentGpu = std::tuple<std::uintptr_t, ErrorFlag*, nb::callable>;
using ToRun = std::tuple<nb::callable, int, std::optional<LentGpu>>;
/// Or, to a call that only checks: a function from a GPU's address and a size to a tensor of bytes.
using ToCheck = std::tuple<std::optional<nb::callable>>;
using Lent = std::variant<ToRun, ToCheck>;

void* pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

Context checking(const std::optional<nb::callable>& read) {
  Context context{.check_only = true};
  if (read) {
    context.copy_to_host = [&read = *read](const std::byte* source, std::span<std::byte> target) {
      const nb::object bytes = read(reinterpret_cast<std::uintptr_t>(source), target.size());
      std::copy_n(nb::cast<TensorView>(bytes).at(0), target.size(), target.data());
    };
  }
  return context;
}

/// Runs an operator without the interpreter's lock.
template <typename Args>
void call(void (*op)(const Args&, const Context&), const Lent& either, const Args& args) {
  if (const ToCheck* to_check = std::get_if<ToCheck>(&either)) {
    op(args, checking(std::get<0>(*to_check)));
    return;
  }
  const auto& lent = std::get<ToRun>(either);
  nb::object workspace;
  const auto allocate = [&](std::size_t bytes) {
    const nb::gil_scoped_acquire locked;
    workspace = std::get<0>(lent)(bytes);
    return nb::cast<TensorView>(workspace).data;
  };
  Context context{.allocate = allocate, .threads = std::get<1>(lent)};
  if (const std::optional<LentGpu>& gpu = std::get<2>(lent)) {
    context.stream = pointer(std::get<0>(*gpu));
    context.error_flag = std::get<1>(*gpu);
    context.cublas = [&find = std::get<2>(*gpu)] {
      const nb::gil_scoped_acquire locked;
      const auto [handle, library] = nb::cast<std::tuple<std::uintptr_t, std::uintptr_t>>(find());
      return Cublas{pointer(handle), pointer(library)};
    };
  }
  const nb::gil_scoped_release unlocked;
  op(args, context);
}

Pairing pairing_named(std::string_view name) {
  if (name == "halves") return Pairing::kHalves;
  if (name == "adjacent") return Pairing::kAdjacent;
  if (name == "adjacent_to_halves") return Pairing::kAdjacentToHalves;
  if (name == "none") return Pairing::kNone;
  throw Error(
      Error::Kind::kValue,
      "mla_preprocess: pairing must be halves, adjacent, adjacent_to_halves or none, got '" +
          std::string(name) + "'");
}

/// An EntryLayout's members, with each dtype as its number.
using Entry = const std::optional<std::array<Index, 6>>&;

/// With `entry`, `latent` holds whole entries.
LatentCache cache_of(Tensor latent, Optional rope, Optional scale, Optional static_scale,
                     Entry entry) {
  if (entry) {
    const auto dtype = [](Index number) {
      const bool known = number >= 0 && number <= static_cast<Index>(DType::kFloat8E4M3);
      return known ? static_cast<DType>(number) : DType::kOther;
    };
    const auto [stored, latent_dim, groups, rope_dtype, rope_dim, planar] = *entry;
    return LatentCache::from_entries(
        latent, {dtype(stored), latent_dim, groups, dtype(rope_dtype), rope_dim, planar != 0});
  }
  return {latent, rope.value_or(TensorView{}), static_scale ? static_scale : scale,
          static_scale.has_value()};
}

/// The four optional members that follow the bias, for each projection in turn; or none at all.
using Scales = const std::optional<std::vector<std::optional<TensorView>>>&;

Projection projection_of(Tensor weight, Optional bias, Scales scales, std::size_t place) {
  if (!scales) return {weight, bias};
  const auto at = [&](std::size_t i) { return scales->at(4 * place + i); };
  return {weight, bias, at(0), at(1), at(2), at(3)};
}

// Each function takes its arguments in the order of its torch.ops.latenta schema.

void bind_write_cache(const Lent& lent, Tensor latent, Tensor rope, Tensor cache_latent,
                      Optional cache_rope, Tensor slots, Optional cache_scale,
                      Optional static_scale, Entry entry) {
  call(write_cache, lent,
       {latent, rope, cache_of(cache_latent, cache_rope, cache_scale, static_scale, entry), slots});
}

void bind_read_cache(const Lent& lent, Tensor cache_latent, Optional cache_rope, Tensor slots,
                     Tensor latent, Tensor rope, Optional cache_scale, Optional static_scale,
                     Entry entry) {
  call(read_cache, lent,
       {cache_of(cache_latent, cache_rope, cache_scale, static_scale, entry), slots, latent, rope});
}

void bind_slots_of(const Lent& lent, Tensor positions, Tensor block_table, Index page_size,
                   Optional cu_seqlens, Tensor out) {
  call(slots_of, lent, {positions, block_table, page_size, cu_seqlens, out});
}

void bind_mla_preprocess(const Lent& lent, Tensor hidden, Index heads, Optional q_down,
                         Optional q_down_bias, Optional q_norm, Optional q_norm_bias, float q_eps,
                         Tensor q_up, Optional q_up_bias, Tensor kv_down, Optional kv_down_bias,
                         Tensor kv_norm, Optional kv_norm_bias, float kv_eps, Tensor kv_up,
                         std::string_view pairing, float latent_scale, Optional cos_sin,
                         Optional positions, Tensor cache_latent, Optional cache_rope, Tensor slots,
                         Optional query_scale, bool absorb, Tensor q, Tensor q_rope,
                         Optional q_inner, Optional cache_scale, Optional static_scale, Entry entry,
                         Scales scales) {
  MlaWeights weights{.heads = heads,
                     .q_up = projection_of(q_up, q_up_bias, scales, 1),
                     .kv_down = projection_of(kv_down, kv_down_bias, scales, 2),
                     .kv_norm = {kv_norm, kv_norm_bias, kv_eps},
                     .kv_up = projection_of(kv_up, std::nullopt, scales, 3),
                     .pairing = pairing_named(pairing),
                     .latent_scale = latent_scale};
  if (q_down) weights.q_down = projection_of(*q_down, q_down_bias, scales, 0);
  if (q_norm) weights.q_norm = {*q_norm, q_norm_bias, q_eps};
  call(mla_preprocess, lent,
       {hidden, weights, cos_sin, positions,
        cache_of(cache_latent, cache_rope, cache_scale, static_scale, entry), slots, query_scale,
        absorb, q, q_rope, q_inner});
}

void bind_mla_decode(const Lent& lent, Tensor q_latent, Tensor q_rope, Tensor cache_latent,
                     Optional cache_rope, Tensor block_table, Tensor seq_lens,
                     Optional cu_seqlens_q, float scale, bool causal, bool round_probabilities,
                     bool batch_invariant, Tensor out, Tensor lse, Optional cache_scale,
                     Optional static_scale, Entry entry, Optional visible, bool integer_products) {
  call(mla_decode, lent,
       {q_latent, q_rope, cache_of(cache_latent, cache_rope, cache_scale, static_scale, entry),
        block_table, seq_lens, cu_seqlens_q, scale, causal, round_probabilities, batch_invariant,
        out, lse, visible, integer_products});
}

void bind_varlen_attention(const Lent& lent, Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q,
                           Optional cu_seqlens_k, Optional k_lens, Optional k_starts,
                           Optional q_rope, Optional k_rope, float scale, bool causal,
                           bool round_probabilities, bool batch_invariant, Tensor out, Tensor lse,
                           Optional visible) {
  call(varlen_attention, lent,
       {q, k, v, cu_seqlens_q, cu_seqlens_k, k_lens, k_starts, q_rope, k_rope, scale, causal,
        round_probabilities, batch_invariant, out, lse, visible});
}

void bind_merge_states(const Lent& lent, const std::vector<TensorView>& outs,
                       const std::vector<TensorView>& lses, Tensor out, Tensor lse) {
  call(merge_states, lent, {outs, lses, out, lse});
}

void bind_bmm_transpose(const Lent& lent, Tensor a, Tensor b, Optional bias, Tensor out) {
  call(bmm_transpose, lent, {a, b, bias, out});
}

void bind_bmm_transpose_fp8(const Lent& lent, Tensor a, Tensor b, Tensor b_scale, Index group_size,
                            Tensor out) {
  call(bmm_transpose_fp8, lent, {a, b, b_scale, group_size, out});
}

void bind_project(const Lent& lent, Tensor x, Tensor weight, Optional bias, Scales scales,
                  std::optional<Index> first_row, bool transposed, Tensor out) {
  const auto rows = first_row ? std::optional(HeadRows{*first_row, transposed}) : std::nullopt;
  call(project, lent, {x, projection_of(weight, bias, scales, 0), rows, out});
}

void bind_mrope(const Lent& lent, Tensor q, Optional k, Tensor positions, Tensor cos_sin,
                const std::optional<std::array<Index, 3>>& sections, bool interleave_sections,
                bool adjacent) {
  call(mrope, lent,
       {q, k, positions, cos_sin, sections, interleave_sections,
        adjacent ? Pairing::kAdjacent : Pairing::kHalves});
}

void bind_index_scores(const Lent& lent, Tensor q, Tensor head_weights, Tensor cache_latent,
                       Optional cache_rope, Tensor block_table, Tensor seq_lens,
                       Optional cu_seqlens_q, bool causal, Tensor out, Optional cache_scale,
                       Optional static_scale, Entry entry) {
  call(index_scores, lent,
       {q, head_weights, cache_of(cache_latent, cache_rope, cache_scale, static_scale, entry),
        block_table, seq_lens, cu_seqlens_q, causal, out});
}

void bind_topk_indices(const Lent& lent, Tensor scores, Tensor lengths, Tensor out) {
  call(topk_indices, lent, {scores, lengths, out});
}

void bind_sparse_mla(const Lent& lent, Tensor q_latent, Tensor q_rope, Tensor cache_latent,
                     Optional cache_rope, Tensor indices, Optional counts, Optional sink,
                     float scale, bool round_probabilities, bool batch_invariant,
                     Optional max_logits, Tensor out, Tensor lse, Optional cache_scale,
                     Optional static_scale, Entry entry) {
  call(sparse_mla, lent,
       {q_latent, q_rope, cache_of(cache_latent, cache_rope, cache_scale, static_scale, entry),
        indices, counts, sink, scale, round_probabilities, batch_invariant, out, lse, max_logits});
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const std::array types{PyExc_ValueError, PyExc_TypeError, PyExc_RuntimeError};
    PyErr_SetString(types.at(static_cast<std::size_t>(error.kind())), error.what());
  }
}

void define(nb::module_& module) {
  nb::register_exception_translator(translate);

  module.def("write_cache", bind_write_cache);
  module.def("read_cache", bind_read_cache);
  module.def("slots_of", bind_slots_of);
  module.def("mla_preprocess", bind_mla_preprocess);
  module.def("mla_decode", bind_mla_decode);
  module.def("varlen_attention", bind_varlen_attention);
  module.def("merge_states", bind_merge_states);
  module.def("bmm_transpose", bind_bmm_transpose);
  module.def("bmm_transpose_fp8", bind_bmm_transpose_fp8);
  module.def("project", bind_project);
  module.def("mrope", bind_mrope);
  module.def("index_scores", bind_index_scores);
  module.def("topk_indices", bind_topk_indices);
  module.def("sparse_mla", bind_sparse_mla);

  // Error flags live as long as the process, since a captured graph may point to them.
  nb::set_leak_warnings(false);
  nb::class_<ErrorFlag>(module, "ErrorFlag").def(nb::init<int>()).def("check", &ErrorFlag::check);
  module.def("cuda_architectures", cuda_architectures);

  module.def("version", version);
  module.def("compiler", compiler);
  module.def("active_isa", active_isa);
  module.def("has_run_on_hardware", has_run_on_hardware);
  module.def("select_isa", select_isa);
  module.def("instruction_sets", [] {
    std::vector<std::tuple<std::string, std::string, bool>> sets;
    for (const auto& set : instruction_sets())
      sets.emplace_back(set.name, set.features, set.supported);
    return sets;
  });

  module.def("run_multiply_adds", [](Tensor like, Index rounds, int threads) {
    return cpu::run_multiply_adds(like.dtype, rounds, threads);
  });
  module.def("read_memory", [](Tensor dense, int streams, int level, int threads) {
    cpu::read_memory(dense.at(0), dense.size() * size_of(dense.dtype), streams, level, threads);
  });
}

}  // namespace
}  // namespace latenta

NB_MODULE(_native, module) { latenta::define(module); }
