// Describes ggml's tensors to latenta, in place.
#pragma once

#include <ggml.h>
#include <latenta/latenta.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>

namespace latenta_ggml {

using Index = std::int64_t;

/// Throws latenta's last error, unless the status is LATENTA_OK.
void check(latenta_status status);

/// Returns one of latenta's structs with its defaults.
template <typename Struct>
Struct initialised(latenta_status (*init)(Struct*, std::uint32_t)) {
  Struct result;
  init(&result, LATENTA_ABI);
  return result;
}

/// Tells whether a node has only so many inputs and words of parameters. Those that a newer ggml
/// adds might change what the node means.
bool has_at_most(const ggml_tensor& node, int inputs, int parameters);

struct Axis {
  Index size = 1;
  Index bytes = 0;  ///< The stride
};

/// Returns a tensor with the given axes, and then a dense one of `width` elements.
latenta_tensor view(const void* data, latenta_dtype dtype, std::initializer_list<Axis> axes,
                    Index width);

latenta_tensor view(std::span<const std::int32_t> indices);

/// A tensor as dense rows of channels. In a cache, the tokens are the keys.
struct Rows {
  /// Reads ggml's axes as [channels, tokens, heads, streams].
  static Rows tokens_first(const ggml_tensor& tensor);
  /// Reads them as [channels, heads, tokens, streams].
  static Rows heads_first(const ggml_tensor& tensor);

  [[nodiscard]] Rows narrow(Axis Rows::* axis, Index first, Index count) const;
  [[nodiscard]] Rows channels(Index first, Index count) const;

  /// Tells whether each stream starts one token's stride after the last token of the one before.
  [[nodiscard]] bool streams_join() const;
  /// Returns those streams as one.
  [[nodiscard]] Rows joined() const;
  /// Returns those streams as [T, H, width]. The type must be float32.
  [[nodiscard]] latenta_tensor tensor() const;

  /// Tells whether both have the same rows at the same addresses, whatever their widths.
  [[nodiscard]] bool starts_like(const Rows& other) const;

  [[nodiscard]] std::byte* at(Index token, Index head = 0, Index stream = 0) const {
    return data + token * tokens.bytes + head * heads.bytes + stream * streams.bytes;
  }
  [[nodiscard]] Index row_bytes() const { return static_cast<Index>(ggml_row_size(type, width)); }

  std::byte* data = nullptr;
  ggml_type type = GGML_TYPE_F32;
  Index width = 0;
  Axis tokens{};
  Axis heads{};
  Axis streams{};
};

/// Tells whether a tensor has this type, and dense rows at addresses that suit it.
bool has_rows_of(const ggml_tensor& tensor, ggml_type type);

/// Tells whether latenta can read a tensor as keys or values.
bool is_cache(const ggml_tensor& tensor);

/// Tells whether a type is float32, float16 or bfloat16.
bool is_plain(ggml_type type);

/// How a cache is cut into pages.
enum class Paging : std::uint8_t {
  kStreams,  ///< A page is a stream.
  kRows,     ///< A page is a row. Stream s starts at page s * rows_per_stream.
};

/// Returns a stream's stride in rows: 0 if there is one stream, and -1 if it is no whole number.
Index rows_per_stream(const Rows& cache);

/// Returns rows of a plain type as [pages, page_size, heads, width].
latenta_tensor paged_tensor(const Rows& rows, Paging paging);

/// Returns rows as a cache whose last `rope` channels are its rope. The heads must be side by side.
latenta_latent_cache paged_cache(const Rows& rows, Paging paging, Index rope);

}  // namespace latenta_ggml
