// With a query rank, three launches: both down projections, the up projection beside the query
// norm, and a last one that absorbs, rotates, normalises the keys and caches them. Without one,
// two.
#include <algorithm>
#include <utility>

#include "core/arena.hpp"
#include "cuda/attention/attention_plan.cuh"
#include "cuda/load/slots.cuh"
#include "cuda/matmul/gemm_mma.cuh"
#include "cuda/ops/kernels.hpp"
#include "cuda/ops/preprocess.cuh"

namespace latenta::cuda {
namespace {

/// Tokens that go through all launches together; it bounds the scratch memory.
constexpr Index kStageTokens = 2048;

/// A warp turns one absorbed query into int8.
struct QueryCodes {
  Strided absorbed;
  Strided factors;
  Strided q;
  Index rows;
  int heads;
  int width;
  bool through_float16;
};

__global__ void __launch_bounds__(kRowThreads, 4)
    query_codes_kernel(const __grid_constant__ QueryCodes p) {
  const Index token = grid_warp() / p.heads;
  const Index head = grid_warp() % p.heads;
  for (int i = lane_id(); grid_warp() < p.rows && i < p.width; i += kWarp) {
    const float value = load_value(p.absorbed.dtype, p.absorbed.at(token, head), i);
    p.q.at(token, head)[i] = to_int8(value * p.factors.number(head), p.through_float16);
  }
}

/// All that follows the projections, apart from absorption. A warp takes a token's key, or a few of
/// its query heads.
struct Finish {
  static constexpr int kHeads = 4;

  [[nodiscard]] constexpr int warps_per_token() const { return 1 + (heads + kHeads - 1) / kHeads; }
  [[nodiscard]] Index blocks(int threads) const {
    return ceil_div(tokens * warps_per_token(), threads / kWarp);
  }

  LATENTA_DEVICE void run(Index warp) const {
    const Index token = warp / warps_per_token();
    const auto part = static_cast<int>(warp % warps_per_token());
    if (token >= tokens) return;
    const Index slot = slots.index(token);
    const Index position = cos_sin.present ? positions.index(token) : -1;
    const bool turns = position >= 0 && position < table_rows;
    // Only a token that is not cached may lie outside the table.
    const bool lost = cos_sin.present && !turns && slot >= 0;
    if (lost) report(error_word, BadIndex::kPreprocessPosition);
    const auto store_rope = [&](TypedRow source, float factor, TypedRow target) {
      if (turns && per_channel) {
        turn_channels(source, {cos_sin.dtype, cos_sin.at(position)}, rope_dim, factor, target);
      } else if (turns) {
        rotate_row(pairing, source, {cos_sin.dtype, cos_sin.at(position)}, rope_dim, factor,
                   target);
      } else {
        scale_row(source, rope_dim, lost ? kNaN : factor, target);
      }
    };

    if (part > 0) {
      const float factor = query_scale.present ? query_scale.number(token) : 1;
      for (int head = (part - 1) * kHeads; head < lesser(part * kHeads, heads); ++head) {
        std::byte* source = queries.at(token, head);
        if (!absorb) scale_row({q.dtype, source}, nope_dim, factor, {q.dtype, q.at(token, head)});
        store_rope({q.dtype, source + Index{nope_dim} * value_size(q.dtype)}, factor,
                   {q.dtype, q_rope.at(token, head)});
      }
    } else if (slot >= capacity) {
      report(error_word, BadIndex::kPreprocessSlot);
    } else if (slot >= 0) {
      const TypedRow source{c_kv.dtype, c_kv.at(token)};
      const Index row = by_token ? token : slot;
      if (cache.scale.present) {
        const float inverse = kv_norm.inverse_of(source);
        cache.quantise_latent(
            row, [&](int i) { return kv_norm.entry(source, inverse, i) * latent_scale; },
            ascend_rounding);
      } else {
        kv_norm.apply(source, latent_scale, cache.row(cache.latent, row));
      }
      store_rope({source.dtype, source.at(kv_norm.width)}, 1, cache.row(cache.rope, row));
    }
  }

  Strided queries;  ///< [T, H, N + R], as projected
  Strided c_kv;
  Strided cos_sin;
  Strided positions;
  Strided slots;
  Strided query_scale;
  Strided q;
  Strided q_rope;
  CacheRows cache;
  Index capacity;  ///< The slots of the caller's cache
  bool by_token;   ///< `cache` is scratch memory with a row for each token
  RowNorm kv_norm;
  float latent_scale;
  Pairing pairing;
  bool absorb;
  bool per_channel;
  bool ascend_rounding;
  Index tokens;
  Index table_rows;
  int heads;
  int nope_dim;
  int rope_dim;
  std::int32_t* error_word;
};

/// The blocks of the last launch, in their order. The plan comes first, as it takes longest.
struct LastLaunch {
  /// Returns a negative number in a block that is done, and otherwise its block of the product.
  template <int kThreads>
  [[nodiscard]] LATENTA_DEVICE int run_rows() const {
    const int block = static_cast<int>(blockIdx.x) - plan_blocks;
    if (block < 0) {
      planning::plan<kThreads>(attention);
    } else if (block < finish_blocks) {
      finish.run(Index{block} * (kThreads / kWarp) + warp_id());
    }
    return block - finish_blocks;
  }

  Attention attention;
  Finish finish;
  TiledGemm absorb;
  int plan_blocks;
  int finish_blocks;
};

__global__ void __launch_bounds__(kRowThreads, 4)
    finish_kernel(const __grid_constant__ LastLaunch p) {
  static_cast<void>(p.run_rows<kRowThreads>());
}

template <typename Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kResident)
    absorb_and_finish_kernel(const __grid_constant__ LastLaunch p) {
  if (const int block = p.run_rows<Tile::kThreads>(); block >= 0) Tile::run(p.absorb, block);
}

void absorb_and_finish(const Gpu& gpu, const std::optional<Gemm>& absorb, const Finish& finish,
                       const Attention* attention) {
  const std::optional<int> tile =
      absorb && !absorb->dense_along_k() ? tile_for(*absorb, gpu.limits()) : std::nullopt;
  const int threads = tile ? kGemmTiles[*tile].threads() : kRowThreads;
  const Index finish_blocks = finish.blocks(threads);
  LastLaunch all{attention != nullptr ? *attention : Attention{}, finish, TiledGemm(),
                 attention != nullptr ? 1 : 0, static_cast<int>(finish_blocks)};
  if (!absorb || !tile) {
    if (absorb) run_gemms(gpu, *absorb);
    gpu.run(finish_kernel,
            {all.plan_blocks + finish_blocks, threads, sizeof(planning::Shared<kRowThreads>)}, all);
    return;
  }
  const GemmTile& shape = kGemmTiles[*tile];
  const bool scaled = absorb->b_scales.has_value();
  all.absorb = TiledGemm(*absorb, shape.rows, shape.columns);
  with_gemm_tile<false>(absorb->a.dtype, *tile, [&]<DType kType, int kTile>() {
    static_assert(sizeof(planning::Shared<kGemmTiles[kTile].threads()>) <=
                  kGemmTiles[kTile].shared_bytes());
    gpu.run(
        scaled ? absorb_and_finish_kernel<MmaGemm<kType, kTile, false, true>>
               : absorb_and_finish_kernel<MmaGemm<kType, kTile, false>>,
        {all.plan_blocks + finish_blocks + all.absorb.blocks, threads, shape.shared_bytes(scaled)},
        all);
  });
}

/// [tokens, width] each, with aligned rows.
struct Scratch {
  Scratch(Arena& arena, const MlaPreprocessArgs& args) {
    const Index tokens = std::min(kStageTokens, args.hidden.shape[0]);
    const auto take = [&](DType dtype, Index width) {
      const Index pitch = round_up(width, kChunkValues);
      TensorView rows = TensorView::dense(arena.take<std::byte>(tokens * pitch * size_of(dtype)),
                                          dtype, {tokens, pitch});
      rows.shape[1] = width;
      return rows;
    };
    const DType dtype = args.hidden.dtype;
    const bool ascend = args.ascend_rounding;
    const Index inner = args.q_inner ? args.q_inner->shape[1] : 0;
    c_q = take(ascend ? dtype : DType::kFloat32, inner);
    c_kv = take(ascend ? dtype : DType::kFloat32, args.weights.kv_down.weight.shape[0]);
    queries = take(dtype, args.weights.q_up.weight.shape[0]);
    if (ascend && quantiser_of(args.weights.q_up)) exact_inner = take(DType::kFloat32, inner);
    if (Cache(args.cache).reader == Reader::kParts) keys = take(DType::kFloat32, c_kv.shape[1]);
    if (args.q_factors) absorbed = take(dtype, args.q.shape[1] * args.q.shape[2]);
    for_q_down =
        take_quantised_rows(arena, tokens, args.weights.q_down.value_or(Projection{}), ascend);
    for_q_up = take_quantised_rows(arena, tokens, args.weights.q_up, ascend);
    for_kv_down = take_quantised_rows(arena, tokens, args.weights.kv_down, ascend);
    gained = take(dtype, inner);
    factors = TensorView::dense(arena.take<float>(tokens), DType::kFloat32, {tokens});
    for_cublas = take_for_cublas(
        arena, tokens,
        {args.weights.q_down.value_or(Projection{}), args.weights.q_up, args.weights.kv_down});
  }

  TensorView c_q;
  TensorView c_kv;
  TensorView queries;
  std::optional<TensorView> exact_inner;
  std::optional<TensorView> absorbed;  ///< If `q` is int8
  std::optional<TensorView> keys;      ///< If write_cache stores them, as they are made of parts
  QuantisedRows for_q_down;
  QuantisedRows for_q_up;
  QuantisedRows for_kv_down;
  TensorView gained;   ///< c_q times the norm's weight
  TensorView factors;  ///< [tokens]: what the queries from `gained` still lack
  std::byte* for_cublas;
};

void run_stage(const Gpu& gpu, const Launch& launch, const MlaPreprocessArgs& args,
               const Scratch& scratch, Range tokens, const Attention* attention) {
  const auto stretch = [&](const TensorView& tensor) {
    return tensor.narrow(0, tokens.begin, tokens.size());
  };
  const auto stretch_if = [&](const std::optional<TensorView>& tensor) {
    return tensor ? std::optional(stretch(*tensor)) : std::nullopt;
  };
  // Quantises the input, if the projection takes it so, and gives the product.
  const auto project = [&](const TensorView& input, const Projection& projection,
                           const QuantisedRows& quantised, const TensorView& out) {
    quantise_input(gpu, input, projection, quantised);
    Gemm gemm{matmul_of(input, projection, quantised), out.narrow(0, 0, tokens.size()).split(1, 1)};
    gemm.intermediate = true;
    gemm.scratch = scratch.for_cublas;
    return gemm;
  };
  const MlaWeights& weights = args.weights;
  const TensorView hidden = stretch(args.hidden);
  const TensorView queries = scratch.queries.narrow(0, 0, tokens.size());
  const Gemm kv_down = project(hidden, weights.kv_down, scratch.for_kv_down, scratch.c_kv);
  std::optional<TensorView> query_scale = stretch_if(args.query_scale);
  if (weights.q_down && weights.q_norm && args.q_inner) {
    const TensorView q_inner = stretch(*args.q_inner);
    const TensorView gained = scratch.gained.narrow(0, 0, tokens.size());
    Gemm q_down = project(hidden, *weights.q_down, scratch.for_q_down, scratch.c_q);
    QueryNorm norm{RowNorm(*weights.q_norm), Strided(scratch.c_q), Strided(q_inner),
                   Strided(scratch.exact_inner), tokens.size()};
    // Absorption and the rotation take a factor without rounding once more.
    if (decide(args.absorb && !args.ascend_rounding && !weights.q_norm->bias &&
               !quantiser_of(weights.q_up) &&
               can_norm_beside(gpu, project(gained, weights.q_up, {}, queries)))) {
      q_down.gains = weights.q_norm->weight;
      q_down.gained = gained;
      norm.query_scale = Strided(std::exchange(query_scale, scratch.factors));
      norm.factors = Strided(scratch.factors);
      run_gemms(gpu, q_down, kv_down);
      run_norm_beside(gpu, project(gained, weights.q_up, {}, queries), norm);
    } else {
      run_gemms(gpu, q_down, kv_down);
      run_query_norm(gpu, norm);
      const TensorView input = scratch.exact_inner.value_or(q_inner).narrow(0, 0, tokens.size());
      run_gemms(gpu, project(input, weights.q_up, scratch.for_q_up, queries));
    }
  } else {
    run_gemms(gpu, project(hidden, weights.q_up, scratch.for_q_up, queries), kv_down);
  }

  const TensorView by_head = queries.split(1, weights.heads);
  const Index rope_dim = args.q_rope.shape[2];
  const Index nope_dim = by_head.shape[2] - rope_dim;
  const TensorView q = scratch.absorbed
                           ? scratch.absorbed->narrow(0, 0, tokens.size()).split(1, weights.heads)
                           : stretch(args.q);
  std::optional<Gemm> absorb;
  if (args.absorb) {
    absorb = {
        matmul_of(by_head.narrow(2, 0, nope_dim), weights.kv_up, {.transposed = true}, nope_dim), q,
        query_scale};
  }
  const CacheShape shape = shape_of(args.cache);
  const TensorView keys = scratch.keys.value_or(scratch.c_kv).narrow(0, 0, tokens.size());
  const WriteCacheArgs write{keys.narrow(1, 0, shape.latent_dim),
                             keys.narrow(1, shape.latent_dim, rope_dim), args.cache,
                             stretch(args.slots)};
  const Cache target(scratch.keys ? LatentCache{write.latent.split(1, 1), write.rope.split(1, 1)}
                                  : args.cache);
  absorb_and_finish(gpu, absorb,
                    {.queries = Strided(by_head),
                     .c_kv = Strided(scratch.c_kv),
                     .cos_sin = Strided(args.cos_sin),
                     .positions = Strided(stretch_if(args.positions)),
                     .slots = Strided(stretch(args.slots)),
                     .query_scale = Strided(query_scale),
                     .q = Strided(q),
                     .q_rope = Strided(stretch(args.q_rope)),
                     .cache = CacheRows(target),
                     .capacity = shape.slots(),
                     .by_token = scratch.keys.has_value(),
                     .kv_norm = RowNorm(weights.kv_norm),
                     .latent_scale = weights.latent_scale,
                     .pairing = weights.pairing,
                     .absorb = args.absorb,
                     .per_channel = args.per_channel,
                     .ascend_rounding = args.ascend_rounding,
                     .tokens = tokens.size(),
                     .table_rows = args.cos_sin ? args.cos_sin->shape[0] : 0,
                     .heads = static_cast<int>(weights.heads),
                     .nope_dim = static_cast<int>(nope_dim),
                     .rope_dim = static_cast<int>(rope_dim),
                     .error_word = gpu.error_word()},
                    attention);
  if (scratch.keys) write_parts(write, launch, args.ascend_rounding);
  if (!args.q_factors) return;
  const Index rows = tokens.size() * weights.heads;
  gpu.run(query_codes_kernel, {ceil_div(rows, kRowThreads / kWarp), kRowThreads},
          QueryCodes{Strided(q), Strided(args.q_factors), Strided(stretch(args.q)), rows,
                     static_cast<int>(weights.heads), static_cast<int>(q.shape[2]),
                     args.ascend_rounding});
}

void run(const MlaPreprocessArgs& args, const Launch& launch) { preprocess(args, launch, nullptr); }

std::size_t scratch_size(const MlaPreprocessArgs& args, const Launch& /*launch*/) {
  Arena arena;
  const Scratch scratch(arena, args);
  return arena.workspace_size();
}

}  // namespace

void preprocess(const MlaPreprocessArgs& args, const Launch& launch, const Attention* attention) {
  const Gpu gpu(launch);
  Arena arena(launch.workspace);
  const Scratch scratch(arena, args);
  in_stretches(args.hidden.shape[0], kStageTokens, [&](Range tokens) {
    if (attention == nullptr) begin_stretch();  // Otherwise the caller has begun the only one.
    run_stage(gpu, launch, args, scratch, tokens, std::exchange(attention, nullptr));
  });
}

constinit const Kernel<MlaPreprocessArgs> kMlaPreprocess{run, scratch_size};

}  // namespace latenta::cuda
