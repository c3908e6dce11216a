// Reads ggml's additive masks into ranges and lists of keys, so that masked keys cost nothing.
#pragma once

#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "rows.hpp"
#include "team.hpp"

namespace latenta_ggml {

/// A mask over some of a node's streams. Its columns are keys.
struct MaskSource {
  const ggml_tensor* mask;     ///< Null if each query sees every key
  const ggml_tensor* kv_rows;  ///< The row of the cache for each column. Optional.
  Index columns;
  Index queries;  ///< In each stream
  Index first_stream;
  Index streams;
  Index rows_per_stream;  ///< Of the cache
  Index sharing_heads;    ///< The heads of a query that read the same key

  bool operator==(const MaskSource&) const = default;

  /// Returns the mask's row for a token, which is counted across the streams.
  [[nodiscard]] const std::uint16_t* row(Index token, Index head = 0) const;
};

/// What each token sees. Consecutive tokens that see much the same keys form a sequence, which has
/// a list of keys in a block table. Each token sees a range of that list.
struct Visibility {
  enum class Form : std::uint8_t {
    kRanges,  ///< Each token sees one run of columns, where the mask is zero.
    kLists,   ///< The runs have gaps, which the lists leave out.
    kBiased,  ///< A sequence is a stream, its keys are the columns, and the mask must be added.
  };

  [[nodiscard]] Index sequences() const { return std::ssize(lengths); }

  /// Sets the members that name the keys, in a segment or in the arguments of an operator.
  template <typename Args>
  void describe(Args& args) const {
    args.block_table = view(table.data(), LATENTA_DTYPE_INT32, {{sequences(), 4 * width}}, width);
    args.seq_lens = view(lengths);
    args.cu_seqlens_q = view(offsets);
    args.first_visible = view(first);
    args.visible = view(end);
    args.causal = false;
  }

  Form form = Form::kRanges;
  Paging paging = Paging::kStreams;
  std::vector<std::int32_t> offsets{0};  ///< Each sequence's first token, and then all tokens
  std::vector<std::int32_t> lengths;     ///< The keys of each sequence
  std::vector<std::int32_t> table;       ///< [sequences, width] pages
  Index width = 1;
  std::vector<std::int32_t> first;  ///< Where each token's range starts
  std::vector<std::int32_t> end;
  /// [sequences, width]. It is set where `kv_rows` has padding that the mask does not hide.
  std::vector<std::uint8_t> padding;
};

/// The masks of one run of a graph. Most are shared by all layers, and are read once.
class Masks {
 public:
  std::shared_ptr<const Visibility> read(const MaskSource& source, Team& team);

 private:
  std::deque<std::pair<MaskSource, std::shared_ptr<const Visibility>>> known_;
  std::size_t table_entries_ = 0;
};

}  // namespace latenta_ggml
