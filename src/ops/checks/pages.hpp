// The rules of sequences in a paged cache, for the operators that read them.
#pragma once

#include <functional>

#include "ops/checks/host_indices.hpp"

namespace latenta {

/// `Args` has the members `block_table`, `seq_lens` and `cu_seqlens_q`.
template <typename Args>
void check_sequences(const Check& check, const Args& args, Named queries) {
  check.indices({"seq_lens", args.seq_lens}, {{"B"}});
  const Index sequences = args.seq_lens.shape[0];
  check.indices({"block_table", args.block_table}, {{"B", sequences}, {"pages per sequence"}});
  check.indices({"cu_seqlens_q", args.cu_seqlens_q}, {{"B+1", sequences + 1}});
  check.that(args.cu_seqlens_q || queries.view->shape[0] == sequences, "without cu_seqlens_q, ",
             queries.name, " must have one token for each of the ", sequences,
             " entries of seq_lens, got ", queries.view->shape[0]);
}

/// Checks the index values, and returns `given` with them readable. `cache` is any tensor of pages.
/// If `first_key(tokens, length)` is set, a sequence's pages before that key may hold anything.
template <typename Args>
Args check_pages(const Check& check, HostIndices& host, const Args& given, Named queries,
                 const TensorView& cache,
                 const std::function<Index(Index, Index)>& first_key = nullptr) {
  const Args args = host.fetch(given, &Args::block_table, &Args::seq_lens, &Args::cu_seqlens_q);
  check.cumulative({"cu_seqlens_q", args.cu_seqlens_q}, queries.view->shape[0], queries.name);
  const Index pages = cache.shape[0];
  const Index page_size = cache.shape[1];
  const Index columns = args.block_table.shape[1];
  for (Index b = 0; b < args.seq_lens.shape[0]; ++b) {
    const Index length = index_at(args.seq_lens, b);
    check.that(length >= 0 && length <= columns * page_size, "seq_lens[", b, "] must be in [0, ",
               columns * page_size, "], which block_table's ", columns, " pages of ", page_size,
               " hold, got ", length);
    const Index first = first_key ? first_key(tokens_of(args.cu_seqlens_q, b).size(), length) : 0;
    for (Index column = first / page_size; column * page_size < length; ++column) {
      const Index page = index_at(args.block_table, b, column);
      check.that(page >= 0 && page < pages, "block_table[", b, ", ", column,
                 "] must be a page in [0, ", pages, "), got ", page);
    }
  }
  return args;
}

}  // namespace latenta
