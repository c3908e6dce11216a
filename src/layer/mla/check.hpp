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

  /// Its shapes, and that the plan covers `tokens`.
  void step(const Step& step, Index tokens) const;
  /// What `mla_preprocess` would check of them, in a layer that does without it.
  void angles(const Step& step) const;
  /// The input and weights of `prepare`.
  void hidden(const TensorView& hidden) const;
  void queries(const Queries& queries, const Step& step) const;
  void values(Named values, const Queries& queries) const;

  /// Index values, where the host can read them.
  void pages(const Step& step, const Context& context) const;

 private:
  void variations() const;
  void head_scaling(const std::optional<HeadScaling>& scaling, Index heads) const;
  void positions(const Step& step, HostIndices& host) const;
  void routes(const Step& step, Index tokens) const;
  void indexer(const IndexerWeights& weights) const;
  void plan_fits_lengths(const Step& step) const;

  const Check& check_;
  const Layer& layer_;
  Cache cache_;
};

}  // namespace latenta
