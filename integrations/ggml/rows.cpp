#include "rows.hpp"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

namespace latenta_ggml {
namespace {

/// How latenta reads one of ggml's types.
struct Format {
  ggml_type type;
  latenta_dtype storage;
  bool has_scales;  ///< Each of ggml's blocks is then a float16 scale, and its codes.
};

constexpr std::array<Format, 6> kFormats{{
    {GGML_TYPE_F32, LATENTA_DTYPE_FLOAT32, false},
    {GGML_TYPE_F16, LATENTA_DTYPE_FLOAT16, false},
    {GGML_TYPE_BF16, LATENTA_DTYPE_BFLOAT16, false},
    {GGML_TYPE_F8_E4M3, LATENTA_DTYPE_FLOAT8_E4M3, false},
    {GGML_TYPE_Q8_0, LATENTA_DTYPE_INT8, true},
    {GGML_TYPE_Q4_0, LATENTA_DTYPE_INT4, true},
}};

const Format* format_of(ggml_type type) {
  const auto* found = std::ranges::find(kFormats, type, &Format::type);
  return found == kFormats.end() ? nullptr : found;
}

Index bytes_of(latenta_dtype dtype) {
  if (dtype == LATENTA_DTYPE_UINT8) return 1;
  return dtype == LATENTA_DTYPE_FLOAT16 || dtype == LATENTA_DTYPE_BFLOAT16 ? 2 : 4;
}

std::pair<Axis, Axis> pages_of(const Rows& rows, Paging paging) {
  if (paging == Paging::kStreams) return {rows.streams, rows.tokens};
  const Index pages = (rows.streams.size - 1) * rows_per_stream(rows) + rows.tokens.size;
  return {{pages, rows.tokens.bytes}, {1, rows.tokens.bytes}};
}

/// Describes some channels of rows that have `pitch` bytes.
latenta_row_part part_of(ggml_type type, Index first, Index width, Index pitch) {
  constexpr Index kScaleBytes = 2;
  const Format& format = *format_of(type);
  auto part = initialised(latenta_row_part_init);
  part.width = width;
  part.storage = format.storage;
  part.codes.pitch = pitch;
  part.codes.offset = static_cast<Index>(ggml_row_size(type, first));
  if (!format.has_scales) return part;
  part.groups = width / ggml_blck_size(type);
  part.group_pitch = static_cast<Index>(ggml_type_size(type));
  part.scale = LATENTA_DTYPE_FLOAT16;
  part.scales = part.codes;
  part.codes.offset += kScaleBytes;
  return part;
}

}  // namespace

void check(latenta_status status) {
  if (status != LATENTA_OK) throw std::runtime_error(latenta_last_error());
}

bool has_at_most(const ggml_tensor& node, int inputs, int parameters) {
  const auto is_unset = [](const auto& each) { return !each; };
  return std::ranges::all_of(std::span(node.src).subspan(inputs), is_unset) &&
         std::ranges::all_of(std::span(node.op_params).subspan(parameters), is_unset);
}

latenta_tensor view(const void* data, latenta_dtype dtype, std::initializer_list<Axis> axes,
                    Index width) {
  std::array<Index, LATENTA_MAX_RANK> shape{};
  std::array<Index, LATENTA_MAX_RANK> strides{};
  int rank = 0;
  for (const Axis& axis : axes) {
    shape[rank] = axis.size;
    strides[rank++] = axis.bytes / bytes_of(dtype);
  }
  shape[rank] = width;
  strides[rank++] = 1;
  return latenta_strided(data, dtype, rank, shape.data(), strides.data());
}

latenta_tensor view(std::span<const std::int32_t> indices) {
  return view(indices.data(), LATENTA_DTYPE_INT32, {}, std::ssize(indices));
}

Rows Rows::tokens_first(const ggml_tensor& tensor) {
  const auto axis = [&](int i) { return Axis{tensor.ne[i], static_cast<Index>(tensor.nb[i])}; };
  return {
      static_cast<std::byte*>(tensor.data), tensor.type, tensor.ne[0], axis(1), axis(2), axis(3)};
}

Rows Rows::heads_first(const ggml_tensor& tensor) {
  Rows rows = tokens_first(tensor);
  std::swap(rows.tokens, rows.heads);
  return rows;
}

Rows Rows::narrow(Axis Rows::* axis, Index first, Index count) const {
  Rows rows = *this;
  rows.data += first * (rows.*axis).bytes;
  (rows.*axis).size = count;
  return rows;
}

Rows Rows::channels(Index first, Index count) const {
  Rows rows = *this;
  rows.data += ggml_row_size(type, first);
  rows.width = count;
  return rows;
}

bool Rows::streams_join() const {
  return streams.size == 1 || tokens.size == 1 || streams.bytes == tokens.size * tokens.bytes;
}

Rows Rows::joined() const {
  Rows rows = *this;
  rows.tokens = tokens.size == 1 ? streams : Axis{tokens.size * streams.size, tokens.bytes};
  rows.streams = {};
  return rows;
}

latenta_tensor Rows::tensor() const {
  return view(data, LATENTA_DTYPE_FLOAT32, {joined().tokens, heads}, width);
}

bool Rows::starts_like(const Rows& other) const {
  const auto same = [](Axis a, Axis b) {
    return a.size == b.size && (a.size == 1 || a.bytes == b.bytes);
  };
  return data == other.data && type == other.type && same(tokens, other.tokens) &&
         same(heads, other.heads) && same(streams, other.streams);
}

bool has_rows_of(const ggml_tensor& tensor, ggml_type type) {
  if (tensor.type != type || tensor.nb[0] != ggml_type_size(type)) return false;
  const std::size_t alignment = ggml_is_quantized(type) ? 2 : tensor.nb[0];
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
  return (address | tensor.nb[1] | tensor.nb[2] | tensor.nb[3]) % alignment == 0;
}

bool is_cache(const ggml_tensor& tensor) {
  return format_of(tensor.type) != nullptr && has_rows_of(tensor, tensor.type) &&
         !ggml_is_empty(&tensor);
}

bool is_plain(ggml_type type) {
  return type == GGML_TYPE_F32 || type == GGML_TYPE_F16 || type == GGML_TYPE_BF16;
}

Index rows_per_stream(const Rows& cache) {
  if (cache.streams.size == 1) return 0;
  const Index row = cache.tokens.bytes;
  return row > 0 && cache.streams.bytes % row == 0 ? cache.streams.bytes / row : -1;
}

latenta_tensor paged_tensor(const Rows& rows, Paging paging) {
  const auto [pages, page] = pages_of(rows, paging);
  return view(rows.data, format_of(rows.type)->storage, {pages, page, rows.heads}, rows.width);
}

latenta_latent_cache paged_cache(const Rows& rows, Paging paging, Index rope) {
  const auto [pages, page] = pages_of(rows, paging);
  const Index latent = rows.heads.size * rows.width - rope;
  auto cache = initialised(latenta_latent_cache_init);
  if (is_plain(rows.type)) {
    const latenta_dtype dtype = format_of(rows.type)->storage;
    cache.latent = view(rows.data, dtype, {pages, page}, latent);
    cache.rope = view(rows.channels(latent, rope).data, dtype, {pages, page}, rope);
    return cache;
  }
  const Index pitch = rows.heads.size * rows.row_bytes();
  cache.latent = view(rows.data, LATENTA_DTYPE_UINT8, {pages, page}, pitch);
  cache.rope = view(rows.data, LATENTA_DTYPE_FLOAT32, {{pages.size}, {page.size}}, 0);
  cache.parts.items[cache.parts.count++] = part_of(rows.type, 0, latent, pitch);
  if (rope == 0) return cache;
  cache.parts.items[cache.parts.count] = part_of(rows.type, latent, rope, pitch);
  cache.parts.items[cache.parts.count++].is_rope = true;
  return cache;
}

}  // namespace latenta_ggml
