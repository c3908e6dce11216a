#include "latenta/mla_preprocess.hpp"

#include <cmath>

#include "cpu/matmul/weight_strips.hpp"
#include "ops/checks/check.hpp"
#include "ops/checks/host_indices.hpp"
#include "ops/checks/projection_check.hpp"
#include "ops/decode_step.hpp"
#include "ops/launch.hpp"

namespace latenta {
namespace {

/// A norm, which may be absent, with the names that errors give its tensors.
struct NamedNorm {
  NamedNorm(std::string_view name, std::string_view bias_name, const RmsNorm* norm)
      : weight(norm != nullptr ? Named(name, norm->weight) : Named(name, std::nullopt)),
        bias(norm != nullptr ? Named(bias_name, norm->bias) : Named(bias_name, std::nullopt)) {}

  Named weight;
  Named bias;
};

struct NamedWeights {
  explicit NamedWeights(const MlaWeights& weights)
      : q_down(LATENTA_PROJECTION_NAMES("weights.q_down"),
               weights.q_down ? &*weights.q_down : nullptr),
        q_up(LATENTA_PROJECTION_NAMES("weights.q_up"), &weights.q_up),
        kv_down(LATENTA_PROJECTION_NAMES("weights.kv_down"), &weights.kv_down),
        kv_up(LATENTA_PROJECTION_NAMES("weights.kv_up"), &weights.kv_up),
        q_norm("weights.q_norm", "weights.q_norm.bias",
               weights.q_norm ? &*weights.q_norm : nullptr),
        kv_norm("weights.kv_norm", "weights.kv_norm.bias", &weights.kv_norm) {}

  NamedProjection q_down, q_up, kv_down, kv_up;
  NamedNorm q_norm, kv_norm;
};

void check_norm(const Check& check, const NamedNorm& part, Dim width, float eps) {
  check.values(part.weight, {width});
  check.values(part.bias, {width});
  check.that(std::isfinite(eps) && eps >= 0, part.weight.name,
             ".eps must be finite and not negative, got ", eps);
}

/// Returns N, the width of a head's query without its rope channels.
Index check_weights(const Check& check, const MlaPreprocessArgs& args, const CacheShape& cache) {
  const MlaWeights& weights = args.weights;
  const NamedWeights parts(weights);
  const Named like{"hidden", args.hidden};
  const Dim hidden{"D", args.hidden.shape[1]};
  const Dim latent{"C", cache.latent_dim};
  const Index heads = weights.heads;
  check.that(heads > 0, "weights.heads must be at least 1, got ", heads);
  check.that(weights.q_down.has_value() == weights.q_norm.has_value(),
             "weights.q_down and weights.q_norm must come together, got only one");
  check.that(weights.q_down.has_value() == args.q_inner.has_value(),
             "q_inner must be given exactly when weights.q_down is");

  Dim inner = hidden;
  if (weights.q_norm) {
    inner = {"Q", parts.q_down.check(check, {"Q"}, hidden, like)};
    check_norm(check, parts.q_norm, inner, weights.q_norm->eps);
    check.values({"q_inner", args.q_inner}, {{"T", args.hidden.shape[0]}, inner}, like);
  }
  const Index q_rows = parts.q_up.check(check, {"H*(N+R)"}, inner, like);
  const Index nope_dim = q_rows / heads - cache.rope_dim;
  check.that(q_rows % heads == 0 && nope_dim >= 0,
             "weights.q_up must have H*(N+R) rows, for H=", heads,
             " and the cache's R=", cache.rope_dim, ", got ", q_rows);

  parts.kv_down.check(check, {"the cache's C+R", cache.latent_dim + cache.rope_dim}, hidden, like);
  check_norm(check, parts.kv_norm, latent, weights.kv_norm.eps);
  const Index kv_rows = parts.kv_up.check(check, {"H*(N+V)"}, latent, like);
  check.that(kv_rows % heads == 0 && kv_rows / heads >= nope_dim,
             "weights.kv_up must have H*(N+V) rows, for H=", heads, " and N=", nope_dim, ", got ",
             kv_rows);
  parts.kv_up.check_weight_only(check);
  check.finite("weights.latent_scale", weights.latent_scale);
  return nope_dim;
}

bool rotates(const MlaPreprocessArgs& args) {
  return args.weights.pairing != Pairing::kNone && shape_of(args.cache).rope_dim > 0;
}

Check check_shapes(const MlaPreprocessArgs& args) {
  const Check check("mla_preprocess", {"the cache", args.cache.latent});
  const Cache cache = check.cache(args.cache);
  const Named like{"hidden", args.hidden};
  check.activations(like, {{"T"}, {"D"}}, cache);
  const MlaWeights& weights = args.weights;
  if (weights.q_down) check_strips(check, {"weights.q_down", weights.q_down->weight}, 2);
  check_strips(check, {"weights.q_up", weights.q_up.weight}, 2);
  check_strips(check, {"weights.kv_down", weights.kv_down.weight}, 2);
  const Index nope_dim = check_weights(check, cpu::without_strips(args), cache);
  const Dim tokens{"T", args.hidden.shape[0]};
  const Dim heads{"H", args.weights.heads};
  const Dim rope{"R", cache.rope_dim};
  if (rotates(args)) {
    check.that(cache.rope_dim % 2 == 0, "cache.rope must have an even width to be rotated, got ",
               cache.rope_dim);
    check.that(args.cos_sin && args.positions,
               "cos_sin and positions must be given unless weights.pairing is none, got no ",
               args.cos_sin ? "positions" : "cos_sin");
    check.that(!args.per_channel || args.weights.pairing == Pairing::kHalves,
               "per_channel needs weights.pairing to be halves");
    check.values({"cos_sin", args.cos_sin},
                 {{"P"}, args.per_channel ? Dim{"2R", 2 * cache.rope_dim} : rope});
    check.indices({"positions", args.positions}, {tokens});
  }
  check.indices({"slots", args.slots}, {tokens});
  check.exactly(DType::kFloat32, {"query_scale", args.query_scale}, {tokens});
  const Dim width = args.absorb ? Dim{"C", cache.latent_dim} : Dim{"N", nope_dim};
  if (args.q_factors) {
    check.that(args.absorb, "q_factors must be left out without absorb");
    check.exactly(DType::kFloat32, {"q_factors", args.q_factors}, {heads});
    check.codes(DType::kInt8, {"q", args.q}, {tokens, heads, width});
  } else {
    check.values({"q", args.q}, {tokens, heads, width}, like);
  }
  check.values({"q_rope", args.q_rope}, {tokens, heads, rope}, like);
  return check;
}

void check_places(const Check& check, const MlaPreprocessArgs& args) {
  check.slots(args.slots, args.cache);
  if (!args.cos_sin || !args.positions) return;
  const Index rows = args.cos_sin->shape[0];
  for (Index t = 0; t < args.slots.shape[0]; ++t) {
    if (index_at(args.slots, t) < 0) continue;
    const Index position = index_at(*args.positions, t);
    check.that(position >= 0 && position < rows, "positions[", t,
               "] must be a row of cos_sin, in [0, ", rows, "), got ", position);
  }
}

/// On a GPU, write_cache's kernel stores rows of parts. This runs only its check at first use.
void check_writer_of_parts(const Check& check, const MlaPreprocessArgs& args,
                           const Context& context) {
  if (check.lead().device != Device::kCuda || context.check_only) return;
  const Cache cache(args.cache);
  if (cache.reader != Reader::kParts) return;
  const auto rows = [&](Index width) {
    return TensorView::dense(nullptr, DType::kFloat32, {args.slots.shape[0], width});
  };
  const ScopedValue checking(cuda::only_checking, true);
  check.kernels().write_cache->run(
      {rows(cache.latent_dim), rows(cache.rope_dim), args.cache, args.slots},
      launch_of(check, context));
}

}  // namespace

MlaPreprocessArgs without_unused_table(MlaPreprocessArgs args) {
  if (!rotates(args)) args.cos_sin = args.positions = std::nullopt;
  return args;
}

void mla_preprocess(const MlaPreprocessArgs& args, const Context& context) {
  const Check check = check_shapes(args);
  const MlaPreprocessArgs used = without_unused_table(args);
  const NamedWeights parts(used.weights);
  const std::initializer_list<Named> results = {{"q", used.q},
                                                {"q_rope", used.q_rope},
                                                {"q_inner", used.q_inner},
                                                {"cache.latent", used.cache.latent},
                                                {"cache.rope", used.cache.rope},
                                                written_scale(used.cache)};
  check.results(results, {{"hidden", used.hidden},
                          {"cos_sin", used.cos_sin},
                          {"positions", used.positions},
                          {"slots", used.slots},
                          {"query_scale", used.query_scale},
                          {"q_factors", used.q_factors},
                          fixed_scale(used.cache),
                          parts.q_norm.weight,
                          parts.q_norm.bias,
                          parts.kv_norm.weight,
                          parts.kv_norm.bias});
  for (const NamedProjection* part : {&parts.q_down, &parts.q_up, &parts.kv_down, &parts.kv_up})
    part->check_unwritten(check, results);
  if (HostIndices host(check, context); host.readable()) {
    check_places(check, host.fetch(used, &MlaPreprocessArgs::slots, &MlaPreprocessArgs::positions));
  }
  check_writer_of_parts(check, used, context);
  launch(check, &KernelTable::mla_preprocess, used, context);
}

std::size_t workspace_size(const MlaPreprocessArgs& args, const Context& context) {
  return scratch_size(check_shapes(args), &KernelTable::mla_preprocess, without_unused_table(args),
                      context);
}

}  // namespace latenta
