// The compressor, and a compressed layer's step and stages. layer/compressed/ writes the arguments.
#include "layer_fields.hpp"

namespace latenta::bindings {
namespace {

/// A compressor is four parts: values, gates, position bias and norm.
enum CompressedPart : std::uint8_t {
  kDown,
  kDownNorm,
  kUp,
  kKv,
  kRowNorm,
  kSink,
  kOutDown,
  kOutUp,
  kIndexerQ,
  kIndexerHeadWeights,
  kIndexerK,
  kIndexerKNorm,
  kCompressor,
  kKeyCompressor = kCompressor + 4,
};

/// The places of the norms in `epsilons`.
enum Epsilon : std::uint8_t { kOfDown, kOfRow, kOfEntry, kOfKey };

struct WeightsCall : RoledWeights {
  [[nodiscard]] std::optional<Projection> maybe(Index part) const {
    return has(part) ? std::optional(projection(part)) : std::nullopt;
  }

  [[nodiscard]] Optional tensor(Index part) const {
    return has(part) ? Optional(projection(part).weight) : std::nullopt;
  }

  [[nodiscard]] HeadNorm norm(Index part, Epsilon eps) const {
    return {tensor(part), epsilons.at(eps)};
  }

  [[nodiscard]] std::optional<CompressorWeights> compressor(Index part, Epsilon eps,
                                                            bool overlaps) const {
    if (!has(part)) return std::nullopt;
    return CompressorWeights{projection(part), maybe(part + 1), tensor(part + 2),
                             norm(part + 3, eps), overlaps};
  }

  [[nodiscard]] CompressedWeights all_weights() const {
    CompressedWeights all = numbers;
    all.q_down = projection(kDown);
    all.q_norm = norm(kDownNorm, kOfDown);
    all.q_up = projection(kUp);
    all.kv = projection(kKv);
    all.kv_norm = norm(kRowNorm, kOfRow);
    all.sink = projection(kSink).weight;
    all.out_down = projection(kOutDown);
    all.out_up = projection(kOutUp);
    all.compressor = compressor(kCompressor, kOfEntry, overlap);
    if (has(kIndexerQ)) {
      all.indexer = {projection(kIndexerQ), projection(kIndexerHeadWeights),
                     compressor(kKeyCompressor, kOfKey, key_overlap), maybe(kIndexerK),
                     norm(kIndexerKNorm, kOfKey)};
    }
    if (candidates.blocks != 0) all.candidates = candidates;
    return all;
  }

  CompressedWeights numbers;
  std::vector<float> epsilons;
  bool overlap = false;
  bool key_overlap = false;
  Candidates candidates;
};

template <typename Call>
void add_weights(Operator<Call>& op) {
  op.FIELD(weights)
      .FIELD(roles)
      .IN(numbers, heads)
      .IN(numbers, groups)
      .IN(numbers, window)
      .IN(numbers, rate)
      .IN(numbers, top_k)
      .IN(numbers, scale)
      .IN(numbers, head_eps)
      .FIELD(epsilons)
      .FIELD(overlap)
      .FIELD(key_overlap)
      .IN(candidates, block_size)
      .IN(candidates, blocks)
      .IN(candidates, picks);
}

struct StepCall : WeightsCall {
  [[nodiscard]] CompressedLayer layer() {
    step.longest = longest && !longest->empty() ? longest->front() : 0;
    const auto maybe_cache = [](const CacheOperands& cache) {
      return cache.latent ? std::optional(cache.cache()) : std::nullopt;
    };
    const CompressedCaches caches{window_rows.cache(), maybe_cache(entries), maybe_cache(keys),
                                  state, key_state};
    drop_unused_columns(caches);
    return {all_weights(), caches, round_probabilities, batch_invariant};
  }

  /// Scratch memory follows the entry table's width. On the CPU, the lengths say how much of that
  /// is in use. Arguments that are not sound are left to the layer's checks.
  void drop_unused_columns(const CompressedCaches& caches) {
    const TensorView& lengths = step.seq_lens;
    const bool readable = lengths.device == Device::kCpu && lengths.rank == 1 &&
                          (lengths.dtype == DType::kInt32 || lengths.dtype == DType::kInt64);
    if (!readable || !caches.entries || !step.entry_table || step.entry_table->rank != 2) return;
    const Index page_size =
        std::min(caches.entries->latent.shape[1],
                 (caches.keys ? *caches.keys : *caches.entries).latent.shape[1]);
    if (page_size < 1 || numbers.rate < 1) return;
    Index most = 0;
    for (Index b = 0; b < lengths.shape[0]; ++b) most = std::max(most, index_at(lengths, b));
    Index& columns = step.entry_table->shape[1];
    const Index full = most / numbers.rate / page_size;
    if (full < columns) columns = full + 1;
  }

  CacheOperands window_rows;
  CacheOperands entries;
  CacheOperands keys;
  Optional state;
  Optional key_state;
  CompressedStep step;
  Lengths longest;  ///< One number, which torch.compile may leave open
  bool round_probabilities = false;
  bool batch_invariant = false;
  TensorView hidden;
  CompressedQueries queries;
  TensorView out;
};

template <typename Run>
void define_stage(nb::module_& module, Operator<StepCall> op, bool writes_caches, bool attends,
                  Run run) {
  using Call = StepCall;
  const auto written = [](bool is, char alias) { return is ? alias : '\0'; };
  add_weights(op);
  add_cache(op, "window_", &Call::window_rows, written(writes_caches, 'd'));
  add_cache(op, "entries_", &Call::entries, written(writes_caches, 'g'));
  add_cache(op, "keys_", &Call::keys, written(writes_caches, 'j'));
  op.RESULT(state, written(writes_caches, 'm'))
      .RESULT(key_state, written(writes_caches, 'n'))
      .IN(step, seq_lens)
      .IN(step, cu_seqlens_q)
      .FIELD(longest)
      .IN(step, window_table)
      .IN(step, entry_table)
      .IN(step, state_table)
      .IN(step, cos_sin)
      .IN(step, positions)
      .IN(step, entry_positions)
      .IN(step, window_sizes)
      .IN(step, selection, written(attends, 'o'))
      .IN(step, candidates, written(attends, 'p'))
      .FIELD(round_probabilities)
      .FIELD(batch_invariant)
      .define(module,
              [run](Call& call, const Context& context) { run(call.layer(), call, context); });
}

void define_stages(nb::module_& module) {
  using Call = StepCall;
  using Op = Operator<Call>;
  define_stage(module, Op("compressed_layer").FIELD(hidden).RESULT(out, 'a'), true, true,
               [](const CompressedLayer& layer, const Call& call, const Context& context) {
                 run(CompressedRunArgs{layer, call.step, call.hidden, call.out}, context);
               });
  define_stage(
      module,
      Op("compressed_prepare")
          .FIELD(hidden)
          .IN(queries, q, 'a')
          .IN(queries, index_q, 'b')
          .IN(queries, index_weights, 'c'),
      true, false, [](const CompressedLayer& layer, const Call& call, const Context& context) {
        prepare(CompressedPrepareArgs{layer, call.step, call.hidden, call.queries}, context);
      });
  define_stage(module,
               Op("compressed_attend")
                   .IN(queries, q)
                   .IN(queries, index_q)
                   .IN(queries, index_weights)
                   .RESULT(out, 'a'),
               false, true,
               [](const CompressedLayer& layer, const Call& call, const Context& context) {
                 attend(CompressedAttendArgs{layer, call.step, call.queries, call.out}, context);
               });
}

void define_project_out(nb::module_& module) {
  struct Call : WeightsCall {
    TensorView values;
    TensorView cos_sin;
    TensorView positions;
    TensorView out;
  };
  Operator<Call> op("compressed_project_out");
  add_weights(op.FIELD(values).FIELD(cos_sin).FIELD(positions).RESULT(out, 'a'));
  op.define(module, [](const Call& call, const Context& context) {
    project_out(CompressedProjectOutArgs{call.all_weights(), call.values, call.cos_sin,
                                         call.positions, call.out},
                context);
  });
}

void define_compress(nb::module_& module) {
  struct Call : CompressArgs {
    CacheOperands entries;
    Optional norm_weight;
    Numbers norm_numbers;
  };
  Operator<Call> op("compress");
  op.FIELD(values)
      .FIELD(gates)
      .FIELD(rate)
      .FIELD(overlap)
      .FIELD(position_bias)
      .FIELD(norm_weight)
      .FIELD(norm_numbers)
      .FIELD(cos_sin)
      .FIELD(positions)
      .FIELD(seq_lens)
      .FIELD(cu_seqlens_q)
      .RESULT(state, 'a')
      .FIELD(state_table)
      .FIELD(block_table)
      .RESULT(unturned, 'b');
  add_cache(op, "cache_", &Call::entries, 'c');
  op.define(module, [](Call& call, const Context& context) {
    call.cache = call.entries.cache();
    call.norm = norm_of(call.norm_weight, call.norm_numbers);
    compress(call, context);
  });
}

}  // namespace

void define_compressed(nb::module_& module) {
  define_compress(module);
  define_stages(module);
  define_project_out(module);
}

}  // namespace latenta::bindings
