#include "cpu/attention/tile_reader.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

Index row_bytes_of(const Storage& storage, DType dtype, Index width) {
  return storage.blocks ? ceil_div(width, kBlock) * block_bytes(*storage.blocks)
                        : width * size_of(dtype);
}

std::array<Index, kSpans> row_bytes_of(const RowShape& shape) {
  const Storage& storage = shape.storage;
  return {shape.heads * row_bytes_of(storage, storage.dtype, shape.widths[0]),
          row_bytes_of(storage, storage.rope_dtype, shape.widths[1])};
}

/// Calls `body(cache, places, first)` for each run of rows that are stored in one cache.
template <typename Body>
void for_each_cache(const StoredRows& rows, Index count, const Body& body) {
  for (Index first = 0, end = 0; first < count; first = end) {
    while (end < count && rows.cache[end] == rows.cache[first]) ++end;
    body(*rows.cache[first], std::span(rows.place).subspan(first, end - first), first);
  }
}

}  // namespace

void PlainRows::prefetch(const StoredRows& rows, Index count, PrefetchList& list) const {
  const auto [bytes, rope_bytes] = row_bytes_of(shape);
  // A row's rope may follow its other channels, with at most its scales between them.
  const auto between = reinterpret_cast<std::uintptr_t>(rows.rope[0]) -
                       reinterpret_cast<std::uintptr_t>(rows.row[0]) - bytes;
  if (between < kCacheLine) {
    return list.add_each(std::span(rows.row).first(count),
                         bytes + static_cast<Index>(between) + rope_bytes);
  }
  list.add_each(std::span(rows.scale).first(count), shape.storage.has_codes() ? 4 : 0);
  list.add_each(std::span(rows.row).first(count), bytes);
  list.add_each(std::span(rows.rope).first(count), rope_bytes);
}

void PlainRows::load(const StoredRows& rows, Index count, Source& main, Source& rope) const {
  const Storage& storage = shape.storage;
  RowScales scales = storage.scales;
  scales.rows = storage.has_codes() ? rows.scale.data() : nullptr;
  main = {storage.dtype, rows.row.data(), count, 0, shape.widths[0], scales, storage.gap};
  rope = {storage.rope_dtype, rows.rope.data(), count, 0, shape.widths[1], {}, storage.gap};
  if (!storage.blocks) return;
  main.dtype = rope.dtype = *storage.blocks;
  main.in_blocks = rope.in_blocks = true;
}

void StripRows::prefetch(const StoredRows& rows, Index count, PrefetchList& list) const {
  const auto [bytes, rope_bytes] = row_bytes_of(shape);
  list.add_each(std::span(rows.scale).first(count), shape.storage.has_codes() ? 4 : 0);
  prefetch_strips(std::span(rows.row).first(count), bytes, shape.storage.gap, list);
  prefetch_strips(std::span(rows.rope).first(count), rope_bytes, shape.storage.gap, list);
}

// The pitch is an odd number of cache lines, so that the rows fall in different sets.
PartRows::PartRows(Arena& arena, const RowShape& shape)
    : shape_(shape),
      pitch_((ceil_div(row_bytes_of(shape)[0] + row_bytes_of(shape)[1], kCacheLine) | 1) *
             kCacheLine),
      widened_(arena.take<std::byte>(shape.tile * pitch_)),
      starts_(arena.take<const std::byte*>(kSpans * shape.tile)) {}

Channels PartRows::channels_of(const StoredRows& rows) const {
  return {{rows.first_channel, rows.first_channel + shape_.widths[0]},
          {rows.first_rope_channel, rows.first_rope_channel + shape_.widths[1]}};
}

void PartRows::prefetch(const StoredRows& rows, Index count, PrefetchList& list) const {
  for_each_cache(rows, count, [&](const Cache& cache, auto places, Index /*first*/) {
    prefetch_parts(cache, places, list, channels_of(rows));
  });
}

void PartRows::load(const StoredRows& rows, Index count, Source& main, Source& rope) const {
  const DType dtype = shape_.storage.dtype;
  const std::array first_row{widened_, widened_ + row_bytes_of(shape_)[0]};
  for_each_cache(rows, count, [&](const Cache& cache, auto places, Index first) {
    const Index skipped = first * pitch_;
    read_parts(cache, places, {dtype, first_row[0] + skipped, first_row[1] + skipped, pitch_},
               channels_of(rows));
  });
  const auto source_of = [&](int span) {
    const std::byte** starts = starts_ + span * shape_.tile;
    for (Index j = 0; j < count; ++j) starts[j] = first_row[span] + j * pitch_;
    return Source{dtype, starts, count, 0, shape_.widths[span]};
  };
  main = source_of(0);
  rope = source_of(1);
}

TileReader::TileReader(Arena& arena, const BlockShape& shape)
    : keys_(rows_for(arena, {shape.key_storage, shape.key_widths, shape.keys, shape.heads})),
      values_(shape.separate_values
                  ? rows_for(arena,
                             {shape.value_storage, {shape.value_width, 0}, shape.keys, shape.heads})
                  : SharedRows{}),
      value_width_(shape.value_width),
      key_bytes_(row_bytes_of(shape.key_storage, shape.key_storage.dtype, shape.key_widths[0])),
      value_bytes_(shape.separate_values
                       ? row_bytes_of(shape.value_storage, shape.value_storage.dtype, value_width_)
                       : 0) {}

TileReader::Rows TileReader::rows_for(Arena& arena, const RowShape& shape) {
  if (shape.storage.of_parts) return PartRows(arena, shape);
  if (shape.storage.gap > 0) return StripRows{{shape}};
  return PlainRows{shape};
}

void TileReader::prefetch(const KeyRows& rows, Index count, PrefetchList& list) const {
  std::visit([&](const auto& keys) { keys.prefetch(rows.keys, count, list); }, keys_);
  // A caller may pass a view of its keys as the values.
  if (rows.values.row[0] != nullptr && rows.values.row[0] == rows.keys.row[0]) return;
  std::visit([&](const auto& values) { values.prefetch(rows.values, count, list); }, values_);
}

void TileReader::next_head(KeyRows& rows, Index count) const {
  for (const std::byte*& row : std::span(rows.keys.row).first(count)) row += key_bytes_;
  for (const std::byte*& row : std::span(rows.values.row).first(count)) row += value_bytes_;
}

const Tile& TileReader::load(const KeyRows& rows, Range keys) {
  const Index count = keys.size();
  tile_.place = keys;
  std::visit([&](const auto& own) { own.load(rows.keys, count, tile_.keys[0], tile_.keys[1]); },
             keys_);
  tile_.values = tile_.keys[0];
  Source no_rope{};
  std::visit([&](const auto& own) { own.load(rows.values, count, tile_.values, no_rope); },
             values_);
  tile_.values.width = value_width_;
  return tile_;
}

}  // namespace latenta::cpu::LATENTA_ISA
