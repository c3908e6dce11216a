// Caches, and the operators that work row by row.
#include "core/instruction_sets.hpp"
#include "format/cache.hpp"
#include "samples/samples.hpp"

namespace latenta {
namespace {

constexpr Index kSampleTokens = 5;

SampledCache cache_of_parts(const LatentCache& real, Sample& s, Index pages, bool written) {
  for (const Index number : numbers_of_parts(real)) s.note(number);
  const DType dtype = real.rope.dtype;
  const CacheShape shape = shape_of(real);
  SampledCache sampled{real, shape.latent_dim, shape.rope_dim};
  sampled.cache.latent =
      s.result(DType::kUInt8, {pages, kSamplePage, s.note(real.latent.shape[2])});
  sampled.cache.rope = s.result(dtype, {pages, kSamplePage, s.note(real.rope.shape[2])});
  if (written || !s.has_memory()) return sampled;
  // Random bytes would hold NaN, and scales of any size.
  const Index slots = pages * kSamplePage;
  s.run(*portable_kernels().write_cache,
        {.latent = s.values(dtype, {slots, sampled.latent_dim}),
         .rope = s.values(dtype, {slots, sampled.rope_dim}),
         .cache = sampled.cache,
         .slots = s.indices(DType::kInt64, {slots}, [](Index i) { return i; })});
  return sampled;
}

std::optional<HeadNorm> head_norm_like(const std::optional<HeadNorm>& real, Sample& s,
                                       Index width) {
  if (!s.has(real) || !real) return std::nullopt;
  return HeadNorm{.weight = s.values(real->weight, {width}), .offset = 0.125F};
}

}  // namespace

SampledCache sample_cache(const LatentCache& real, Sample& s, Index pages, Index latent_dim,
                          Index rope_dim, bool written) {
  const Cache given(real);
  if (s.note(given.reader) == Reader::kParts) return cache_of_parts(real, s, pages, written);
  if (s.note(given.rope_dim == 0)) rope_dim = 0;
  const auto rows = [&](DType dtype, Index width) {
    const Sample::Sizes shape{pages, kSamplePage, width};
    return written ? s.result(dtype, shape) : s.values(dtype, shape);
  };
  LatentCache cache{.latent = rows(given.latent().storage, latent_dim),
                    .rope = rows(given.format.dtype, rope_dim),
                    .static_scale = s.note(given.format.static_scale),
                    .nz = s.note(given.gap() > 0)};
  if (given.reader == Reader::kScaledCodes) {
    const Index groups =
        s.note(given.latent().groups > 1) ? std::max<Index>(latent_dim / 128, 2) : 1;
    cache.scale = written && !cache.static_scale ? rows(DType::kFloat32, groups)
                                                 : s.scales({pages, kSamplePage, groups}, -6);
  }
  return {cache, latent_dim, rope_dim};
}

TensorView sample_slots(DType dtype, Sample& s, Index tokens) {
  return s.indices(dtype, {tokens},
                   [](Index t) { return t == 1 ? -1 : t * 7 % (2 * kSamplePage); });
}

WriteCacheArgs sample_of(const WriteCacheArgs& real, Sample& s) {
  const auto [cache, latent, rope] = sample_cache(real.cache, s, 2, 320, 16, true);
  return {.latent = s.values(real.latent.dtype, {kSampleTokens, latent}),
          .rope = s.values(real.rope.dtype, {kSampleTokens, rope}),
          .cache = cache,
          .slots = sample_slots(real.slots.dtype, s, kSampleTokens)};
}

ReadCacheArgs sample_of(const ReadCacheArgs& real, Sample& s) {
  const auto [cache, latent, rope] = sample_cache(real.cache, s, 2, 320, 16, false);
  return {.cache = cache,
          .slots = sample_slots(real.slots.dtype, s, kSampleTokens),
          .latent = s.result(real.latent.dtype, {kSampleTokens, latent}),
          .rope = s.result(real.rope.dtype, {kSampleTokens, rope})};
}

SlotsOfArgs sample_of(const SlotsOfArgs& real, Sample& s) {
  return {.positions = s.list(real.positions.dtype, {7, -1, 0, 14}),
          .block_table = s.indices(real.block_table.dtype, {4, 3}, [](Index i) { return 20 - i; }),
          .page_size = 5,
          .cu_seqlens = s.list(real.cu_seqlens, {0, 2, 2, 3, 4}),
          .out = s.result(DType::kInt64, {4})};
}

MropeArgs sample_of(const MropeArgs& real, Sample& s) {
  // The last of three runs of eight pairs is short.
  constexpr Index kPairs = 20;
  constexpr Index kWidth = 72;
  constexpr Index kPositions = 11;
  const DType dtype = real.q.dtype;
  const bool per_channel = s.note(real.per_channel);
  const Index columns = (per_channel ? 4 : 2) * kPairs;
  const auto position = [](Index i) { return i * 4 % kPositions; };
  MropeArgs args{.q = s.changed(s.values(dtype, {kSampleTokens, 7, kWidth})),
                 .k = s.values(real.k, {kSampleTokens, 2, kWidth}),
                 .positions = s.note(real.positions.rank == 1)
                                  ? s.indices(real.positions.dtype, {kSampleTokens}, position)
                                  : s.indices(real.positions.dtype, {3, kSampleTokens}, position),
                 .cos_sin = s.values(real.cos_sin.dtype, {kPositions, columns}),
                 .interleave_sections = s.note(real.interleave_sections),
                 .pairing = s.note(real.pairing),
                 .per_channel = per_channel,
                 .first_channel = s.note(real.first_channel > 0) ? 8 : 0,
                 .inverse = s.note(real.inverse),
                 .q_norm = head_norm_like(real.q_norm, s, kWidth),
                 .k_norm = head_norm_like(real.k_norm, s, kWidth),
                 .norm_after = s.note(real.norm_after)};
  if (args.k) s.changed(*args.k);
  if (s.has(real.sections)) args.sections = {columns / 2 - 11, 6, 5};
  args.axes = s.indices(real.axes, {columns / 2},
                        [&](Index i) { return args.positions.rank == 1 ? 0 : i * i % 7 % 3; });
  if (s.has(real.cache) && real.cache) {
    args.cache = {
        .keys = s.result(real.cache->keys.dtype,
                         {2, kSamplePage, 2, s.note(real.cache->keys.shape[3] > 0) ? kWidth : 0}),
        .slots = sample_slots(real.cache->slots.dtype, s, kSampleTokens),
        .v = s.values(real.cache->v, {kSampleTokens, 2, 40}),
        .values = s.result(real.cache->values, {2, kSamplePage, 2, 40})};
  }
  return args;
}

TopkIndicesArgs sample_of(const TopkIndicesArgs& real, Sample& s) {
  return {.scores = s.values(real.scores.dtype, {2, 700}),
          .lengths = s.list(real.lengths.dtype, {690, 30}),
          .out = s.result(DType::kInt32, {2, 90})};
}

SampledStates sample_of(const MergeStatesArgs& real, Sample& s) {
  constexpr Index kHeads = 3;
  constexpr std::size_t kMostStates = 18;  // A GPU has another kernel for more than 16.
  const Index width = s.note(real.out.shape[2] > 64) ? 264 : 40;
  SampledStates args;
  for (std::size_t i = 0, count = s.note(std::min(real.outs.size(), kMostStates)); i < count; ++i) {
    args.all_outs.push_back(s.values(real.outs[i].dtype, {kSampleTokens, kHeads, width}));
    args.all_lses.push_back(s.values(DType::kFloat32, {kSampleTokens, kHeads}, 1));
  }
  args.outs = args.all_outs;
  args.lses = args.all_lses;
  args.sink = s.values(real.sink, {kHeads});
  // The result may take the place of a state.
  const bool in_place = s.note(real.lse.data == real.lses[0].data);
  args.out = s.result(real.out.dtype, {kSampleTokens, kHeads, width});
  args.lse =
      in_place ? s.changed(args.lses[0]) : s.result(DType::kFloat32, {kSampleTokens, kHeads});
  return args;
}

}  // namespace latenta
