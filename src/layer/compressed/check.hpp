// The rules of a compressed layer's arguments. Its operators check the rest when they are sized.
#pragma once

#include "latenta/compressed_layer.hpp"
#include "ops/checks/cache_pool.hpp"
#include "ops/checks/check.hpp"

namespace latenta {

/// Of the weights after attention, for `values` [T, H, D].
void check_output(const Check& check, const CompressedWeights& weights, Index width, Named like,
                  Named out, Index tokens);

class CompressedCheck {
 public:
  /// Checks all shapes of the layer and the step.
  CompressedCheck(const Check& check, const CompressedLayer& layer, const CompressedStep& step,
                  Index tokens);

  void hidden(const TensorView& hidden) const;
  void queries(const CompressedQueries& queries) const;

  /// That nothing which is written shares memory, and the index values where they can be read.
  void contents(std::initializer_list<Named> results, std::initializer_list<Named> inputs,
                const Context& context) const;

  [[nodiscard]] Index width() const { return width_; }

 private:
  void weights() const;
  void entries() const;
  void indexer(const EntryIndexerWeights& weights) const;
  void step() const;
  void rows(const CompressedStep& read, CachePool& pool) const;
  void selection(const CompressedStep& read) const;

  const Check& check_;
  const CompressedWeights& weights_;
  const CompressedCaches& caches_;
  const CompressedStep& step_;
  Cache window_;
  Index tokens_;
  Index width_;
};

}  // namespace latenta
