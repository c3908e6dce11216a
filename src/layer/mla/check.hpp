// What a layer asks of its arguments, beyond what each of its operators checks for itself.
#pragma once

#include "latenta/layer.hpp"
#include "ops/checks/check.hpp"
#include "ops/checks/host_indices.hpp"

namespace latenta {

class LayerCheck {
 public:
  /// Checks what every stage uses: the options, the caches and `kv_up`.
  LayerCheck(const Check& check, const Layer& layer);

  /// Checks the step's shapes.
  void step(const Step& step, Index tokens) const;
  /// Checks that the plan covers the step's tokens.
  void routes(const Step& step) const;
  void selection(const Step& step) const;
  /// Checks what `mla_preprocess` would of the angles, for a stage that does without it.
  void angles(const Step& step, bool rotates) const;
  /// Checks the input, the weights and the step of `prepare`.
  void hidden(const TensorView& hidden, const Step& step) const;
  void projected(const Projected& projected, const Queries& out, const Step& step) const;
  void queries(const Queries& queries, const Step& step) const;
  /// Each head must have `width` gates; a width of 0 means none.
  void gates(const Queries& queries, Index width) const;
  void values(Named values, const Queries& queries) const;

  // These check index values, which the host must be able to read.

  void pages(const Step& step, HostIndices& host) const;
  void positions(const Step& step, HostIndices& host) const;
  void index_pages(const Step& step, HostIndices& host, bool is_written) const;

 private:
  void variations() const;
  void head_scaling(const std::optional<HeadScaling>& scaling, Index heads) const;
  void query_heads(const Queries& queries, Index tokens) const;
  void indexer(const IndexerWeights& weights) const;
  void index_width(const IndexerWeights& weights, Index width) const;
  void plan_fits_lengths(const Step& step) const;

  const Check& check_;
  const Layer& layer_;
  Cache cache_;
};

}  // namespace latenta
