#include "mask.hpp"

#include <algorithm>

namespace latenta_ggml {
namespace {

using Half = std::uint16_t;
constexpr Half kHidden = 0xFC00;  ///< Minus infinity in float16

/// Columns that are tested together, by loops that the compiler vectorises.
constexpr Index kStretch = 32;

/// A table has at most 32 MiB, and the older tables of a run together at most 8 MiB.
constexpr Index kLargestTable = Index{8} << 20;
constexpr std::size_t kOlderTables = std::size_t{2} << 20;

/// Loading a key costs about as much as multiplying it by so many heads.
constexpr Index kLoadCost = 8;

/// The columns that one token sees.
struct Seen {
  Index first = 0;
  Index end = 0;
  Index count = 0;
  bool is_biased = false;  ///< The mask is not zero at all of them.

  /// Widens the bounds to include another's.
  void include(const Seen& other) {
    if (other.end == 0) return;
    first = end == 0 ? other.first : std::min(first, other.first);
    end = std::max(end, other.end);
  }
};

bool hides_stretch(const Half* row) {
  Half others = 0;
  for (Index c = 0; c < kStretch; ++c) others |= row[c] ^ kHidden;
  return others == 0;
}

Seen scan(const Half* row, Index columns) {
  Index end = columns;
  while (end >= kStretch && hides_stretch(row + end - kStretch)) end -= kStretch;
  while (end > 0 && row[end - 1] == kHidden) --end;
  Index first = 0;
  while (first + kStretch <= end && hides_stretch(row + first)) first += kStretch;
  while (first < end && row[first] == kHidden) ++first;

  // The counters have 16 bits, like the mask, so that a vector holds as many of them.
  constexpr Index kCountable = Index{1} << 15;
  Seen seen{first, end, end - first};
  for (Index start = first; start < end; start += kCountable) {
    Half hidden = 0;
    Half nonzero = 0;
    for (Index c = start; c < std::min(end, start + kCountable); ++c) {
      hidden += static_cast<Half>(row[c] == kHidden);
      nonzero += static_cast<Half>((row[c] & 0x7FFF) != 0);
    }
    seen.count -= hidden;
    seen.is_biased |= nonzero != hidden;
  }
  return seen;
}

/// Tells whether any of `count` columns is visible in `row` and hidden in `other`.
bool sees_more(const Half* row, const Half* other, Index count) {
  Half more = 0;
  for (Index c = 0; c < count; ++c)
    more |= static_cast<Half>(static_cast<Half>(row[c] != kHidden) & (other[c] == kHidden));
  return more != 0;
}

class MaskReader {
 public:
  MaskReader(const MaskSource& source, Team& team)
      : source_(source),
        team_(team),
        tokens_(source.queries * source.streams),
        seen_(tokens_, {0, source.columns, source.columns}) {
    if (source.mask == nullptr) return;
    const Index heads = source.mask->ne[2];
    team.for_each(tokens_, heads * source.columns, [&](Index token, int /*thread*/) {
      Seen seen = scan(source.row(token), source.columns);
      for (Index head = 1; head < heads; ++head)
        seen.include(scan(source.row(token, head), source.columns));
      seen.is_biased |= heads > 1;
      seen_[token] = seen;
    });
  }

  [[nodiscard]] Visibility read() const {
    if (std::ranges::any_of(seen_, &Seen::is_biased) || sees_padding()) return biased();
    const auto is_run = [](const Seen& seen) { return seen.count == seen.end - seen.first; };
    return std::ranges::all_of(seen_, is_run) ? ranges() : lists();
  }

 private:
  /// Returns the columns that any of some tokens sees.
  [[nodiscard]] Seen bounds(Index first_token, Index end_token) const {
    Seen all;
    for (Index token = first_token; token < end_token; ++token) all.include(seen_[token]);
    return all;
  }

  /// Returns a function from a column to its row of the cache, for one token's stream.
  [[nodiscard]] auto cache_rows(Index token) const {
    const Index stream = token / source_.queries;
    const std::int32_t* rows = nullptr;
    if (source_.kv_rows != nullptr) {
      rows = reinterpret_cast<const std::int32_t*>(
          Rows::tokens_first(*source_.kv_rows).at(source_.first_stream + stream));
    }
    return [rows, start = stream * source_.rows_per_stream](Index column) {
      return rows != nullptr ? rows[column] : static_cast<std::int32_t>(start + column);
    };
  }

  /// Returns the page that holds a token's keys, where each page is a stream of the cache.
  [[nodiscard]] std::int32_t stream_page(Index token) const {
    return source_.kv_rows != nullptr ? 0 : static_cast<std::int32_t>(token / source_.queries);
  }

  [[nodiscard]] bool sees_padding() const {
    std::int32_t signs = 0;
    for (Index token = 0; source_.kv_rows != nullptr && token < tokens_; token += source_.queries) {
      const Seen all = bounds(token, token + source_.queries);
      const auto row_of = cache_rows(token);
      for (Index c = all.first; c < all.end; ++c) signs |= row_of(c);
    }
    return signs < 0;
  }

  /// Starts a sequence at each stream, and at each token that does not continue the one before.
  template <typename Continues>
  [[nodiscard]] Visibility sequences(Visibility::Form form, const Continues& continues) const {
    Visibility result;
    result.form = form;
    for (Index token = 1; token <= tokens_; ++token) {
      if (token % source_.queries == 0 || !continues(token))
        result.offsets.push_back(static_cast<std::int32_t>(token));
    }
    result.lengths.resize(result.offsets.size() - 1);
    result.first.resize(tokens_);
    result.end.resize(tokens_);
    return result;
  }

  /// Lets the keys of sequence b start at a column, and go on as far as its tokens see.
  void start_at(Visibility& result, Index b, Index column) const {
    for (Index token = result.offsets[b]; token < result.offsets[b + 1]; ++token) {
      if (seen_[token].end == 0) continue;
      result.first[token] = static_cast<std::int32_t>(seen_[token].first - column);
      result.end[token] = static_cast<std::int32_t>(seen_[token].end - column);
      result.lengths[b] = std::max(result.lengths[b], result.end[token]);
    }
  }

  /// Returns the entries of a table that lists each sequence's rows, and sets its width.
  static Index size_table(Visibility& result) {
    result.paging = Paging::kRows;
    result.width = std::max(1, std::ranges::max(result.lengths));
    return result.sequences() * result.width;
  }

  /// Tells whether some columns are consecutive rows near the start of their page. latenta shares
  /// out a sequence's keys from the first one on, so a late start would leave threads idle.
  [[nodiscard]] bool starts_page(Index token, const Seen& all) const {
    if (source_.kv_rows == nullptr) return 4 * all.first <= all.end;
    const auto row_of = cache_rows(token);
    std::int32_t moved = 0;
    for (Index c = all.first; c < all.end; ++c) moved |= row_of(c) ^ static_cast<std::int32_t>(c);
    return moved == 0 && 4 * all.first <= all.end;
  }

  [[nodiscard]] Visibility ranges() const {
    Visibility result = sequences(Visibility::Form::kRanges, [&](Index token) {
      return seen_[token].first < seen_[token - 1].end && seen_[token - 1].first < seen_[token].end;
    });
    std::vector<Seen> all;
    bool needs_table = false;
    for (Index b = 0; b < result.sequences(); ++b) {
      all.push_back(bounds(result.offsets[b], result.offsets[b + 1]));
      needs_table = needs_table || !starts_page(result.offsets[b], all[b]);
    }
    for (Index b = 0; b < result.sequences(); ++b) {
      start_at(result, b, needs_table ? all[b].first : 0);
      if (!needs_table) result.table.push_back(stream_page(result.offsets[b]));
    }
    if (!needs_table) return result;
    const Index entries = size_table(result);
    if (entries > kLargestTable) return biased();
    result.table.resize(entries);
    for (Index b = 0; b < result.sequences(); ++b) {
      const auto row_of = cache_rows(result.offsets[b]);
      for (Index i = 0; i < result.lengths[b]; ++i)
        result.table[b * result.width + i] = row_of(all[b].first + i);
    }
    return result;
  }

  /// Tells whether a token sees all that the token before it sees.
  [[nodiscard]] bool extends_previous(Index token) const {
    constexpr Index kStep = 8 * kStretch;
    const Seen& previous = seen_[token - 1];
    const Half* row = source_.row(token);
    const Half* before = source_.row(token - 1);
    for (Index c = previous.first; c < previous.end; c += kStep) {
      if (sees_more(before + c, row + c, std::min(kStep, previous.end - c))) return false;
    }
    return true;
  }

  /// Lists the rows that a token sees, but for those that are visible in `before`.
  void list_keys(Index token, const Half* before, std::int32_t* list) const {
    const Half* row = source_.row(token);
    const auto row_of = cache_rows(token);
    for (Index start = seen_[token].first; start < seen_[token].end; start += kStretch) {
      const Index end = std::min(start + kStretch, seen_[token].end);
      if (before != nullptr && !sees_more(row + start, before + start, end - start)) continue;
      for (Index c = start; c < end; ++c) {
        if (row[c] != kHidden && (before == nullptr || before[c] == kHidden)) *list++ = row_of(c);
      }
    }
  }

  /// Compares the work with that of a bias, which multiplies all keys within the bounds.
  [[nodiscard]] bool lists_pay(const Visibility& result) const {
    Index saved = 0;
    for (const Seen& seen : seen_)
      saved += (seen.end - seen.first - seen.count) * source_.sharing_heads;
    for (Index token = 0; token < tokens_; token += source_.queries) {
      const Seen all = bounds(token, token + source_.queries);
      saved += (all.end - all.first) * kLoadCost;
    }
    for (const Index length : result.lengths) saved -= length * kLoadCost;
    return saved >= 0;
  }

  /// Each token appends the keys that it adds to its sequence's list, so that it sees a prefix of
  /// that list. A chat's prompt is then one sequence, wherever its keys are in the cache. In a
  /// sparse model, most tokens are sequences of their own.
  [[nodiscard]] Visibility lists() const {
    std::vector<std::uint8_t> extends(tokens_);
    team_.for_each(tokens_, source_.columns, [&](Index token, int /*thread*/) {
      extends[token] = token % source_.queries > 0 && extends_previous(token) ? 1 : 0;
    });
    Visibility result =
        sequences(Visibility::Form::kLists, [&](Index token) { return extends[token] != 0; });
    std::vector<Index> sequence_of(tokens_);
    for (Index token = 0, b = -1; token < tokens_; ++token) {
      sequence_of[token] = extends[token] != 0 ? b : ++b;
      result.lengths[b] = result.end[token] = static_cast<std::int32_t>(seen_[token].count);
    }
    const Index entries = size_table(result);
    if (entries > kLargestTable || !lists_pay(result)) return biased();
    result.table.resize(entries);
    team_.for_each(tokens_, 4 * source_.columns, [&](Index token, int /*thread*/) {
      std::int32_t* list = &result.table[sequence_of[token] * result.width];
      if (extends[token] == 0) return list_keys(token, nullptr, list);
      list_keys(token, source_.row(token - 1), list + seen_[token - 1].count);
    });
    return result;
  }

  [[nodiscard]] Visibility biased() const {
    Visibility result = sequences(Visibility::Form::kBiased, [](Index /*token*/) { return true; });
    for (Index b = 0; b < result.sequences(); ++b) {
      start_at(result, b, 0);
      result.table.push_back(stream_page(result.offsets[b]));
    }
    if (source_.kv_rows == nullptr) return result;
    result.table.assign(size_table(result), 0);
    if (sees_padding()) result.padding.resize(result.table.size());
    for (Index b = 0; b < result.sequences(); ++b) {
      const auto row_of = cache_rows(result.offsets[b]);
      for (Index c = 0, i = b * result.width; c < result.lengths[b]; ++c, ++i) {
        result.table[i] = std::max(row_of(c), 0);
        if (!result.padding.empty()) result.padding[i] = row_of(c) < 0 ? 1 : 0;
      }
    }
    return result;
  }

  const MaskSource& source_;
  Team& team_;
  Index tokens_;
  std::vector<Seen> seen_;
};

}  // namespace

const std::uint16_t* MaskSource::row(Index token, Index head) const {
  const Index stream = (first_stream + token / queries) % mask->ne[3];
  return reinterpret_cast<const Half*>(Rows::tokens_first(*mask).at(token % queries, head, stream));
}

std::shared_ptr<const Visibility> Masks::read(const MaskSource& source, Team& team) {
  for (const auto& [other, visibility] : known_) {
    if (other == source) return visibility;
  }
  // A sparse model has a large table for each layer.
  for (; table_entries_ > kOlderTables; known_.pop_front())
    table_entries_ -= known_.front().second->table.size();
  auto visibility = std::make_shared<const Visibility>(MaskReader(source, team).read());
  known_.emplace_back(source, visibility);
  table_entries_ += visibility->table.size();
  return visibility;
}

}  // namespace latenta_ggml
