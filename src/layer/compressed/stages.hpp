// The stages of a compressed layer, as steps of a pipeline.
#pragma once

#include "latenta/compressed_layer.hpp"
#include "ops/compress.hpp"

namespace latenta::stages {

/// Whether a sequence may have more entries than a query sees.
inline bool must_choose(const CompressedWeights& weights, const CompressedStep& step) {
  return weights.rate > 0 && weights.top_k && step.longest / weights.rate > *weights.top_k;
}

/// All of a compressor's call but its values and gates.
CompressArgs compression_of(const CompressorWeights& weights, Index rate,
                            const CompressedStep& step, const LatentCache& cache,
                            const std::optional<TensorView>& state);

/// One layer in one step. `rows` are some of its tokens, and tensors beside them have only those.
class CompressedStages {
 public:
  /// `input` has a row for each token, and intermediate tensors take its dtype.
  CompressedStages(Pipeline& pipeline, const CompressedLayer& layer, const CompressedStep& step,
                   const TensorView& input);

  void write_caches(const TensorView& hidden) const;

  [[nodiscard]] CompressedQueries take_queries(Index tokens) const;
  void project_queries(Range rows, const TensorView& hidden, const CompressedQueries& out) const;
  void attend(Range rows, const CompressedQueries& queries, const TensorView& values) const;

  [[nodiscard]] const TensorView& positions() const { return positions_; }

 private:
  void compress_into(const CompressorWeights& weights, const TensorView& hidden,
                     const LatentCache& cache, const std::optional<TensorView>& state,
                     const std::optional<TensorView>& unturned) const;
  [[nodiscard]] std::optional<TensorView> selection(Range rows,
                                                    const CompressedQueries& queries) const;
  void select(Range rows, IndexScoresArgs scoring, const TensorView& out) const;
  /// The most entries of a sequence, by both `longest` and the width of the table; at least 1.
  [[nodiscard]] Index most_entries() const;
  void narrow_to_candidates(Range rows, const TensorView& scores, const TensorView& visible) const;

  Pipeline& pipeline_;
  const CompressedLayer& layer_;
  const CompressedWeights& weights_;
  const CompressedCaches& caches_;
  const CompressedStep& step_;
  Paging window_;
  Places places_;
  TensorView positions_;
  DType dtype_;
  Index width_;
};

/// `values` is dense, and is overwritten.
void project_out(Pipeline& pipeline, const CompressedProjectOutArgs& args);

}  // namespace latenta::stages
