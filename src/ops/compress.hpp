// What `compress` shares with the compressed layer.
#pragma once

#include <vector>

#include "latenta/compress.hpp"
#include "ops/checks/cache_pool.hpp"
#include "ops/checks/host_indices.hpp"
#include "ops/pipeline.hpp"

namespace latenta {

/// The results of `token_places`.
struct Places {
  TensorView of_tokens;
  TensorView entries;
};

Places find_places(Pipeline& pipeline, Index tokens, TokenPlacesArgs args);

/// The slot [T] of one row for each token; -1 where `rows` is negative.
TensorView slots_at(Pipeline& pipeline, const TensorView& places, const TensorView& rows,
                    const TensorView& table, const Paging& paging);

/// The norm, then the rotation of the last channels, of `heads` [T, H, D] in place.
MropeArgs turning(const TensorView& heads, const std::optional<HeadNorm>& norm,
                  const TensorView& cos_sin, const TensorView& positions);

/// Normalises, turns and caches the entries `rows` [T, D] that tokens close; `rows` is overwritten.
/// Only the norm, the angles and the results of `args` are read.
void cache_entries(Pipeline& pipeline, const TensorView& places, const TensorView& rows,
                   const CompressArgs& args);

// Index values, which must be readable.

/// Checks that each sequence holds its new tokens.
void check_lengths(const Check& check, const TensorView& seq_lens, const TensorView& offsets,
                   Index tokens);

/// Checks that some rows of sequence b have pages, and adds those to `used`.
void check_rows(const Check& check, Named table, const Paging& paging, Index b, Range rows,
                std::vector<Index>* used = nullptr);

/// All that `compress` reads on the host, apart from what `check_lengths` does. `values` and
/// `gates` are not looked at.
void check_compression(const Check& check, const CompressArgs& args, std::string_view table_name,
                       std::string_view positions_name, CachePool* pool = nullptr);

}  // namespace latenta
