// The scorer for keys in ggml's blocks, which rounds each 32 values of a query to int8 as ggml
// does.
#include <algorithm>
#include <array>
#include <numeric>

#include "cpu/attention/scorers.hpp"
#include "cpu/load/quantise.hpp"
#include "cpu/simd/blocks.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

constexpr Index kBlockWords = kBlock / kIntegersPerWord;

/// A register tile has this many keys, and one or two vectors of queries.
constexpr Index kKeys = kRegisters == 32 ? 8 : 4;

/// This many blocks of each key are laid out at once. MLA's latent has 16.
constexpr Index kBlocks = 16;

/// The keys of a register tile. Their codes are raised by kWeightOffset.
struct alignas(kCacheLine) KeyBlocks {
  std::array<std::array<std::array<float, kBlockWords>, kKeys>, kBlocks> words;
  std::array<float, kBlocks * kKeys> scales;
};

/// Stores a block's int8 codes as words, after it flips the bits `flipped` of each.
[[gnu::always_inline]] inline void store_words(const std::byte* codes, std::uint8_t flipped,
                                               float* words) {
  if constexpr (kIntegersPerWord == 4) {
    using Codes =
        std::uint8_t __attribute__((vector_size(std::min(sizeof(Vec), std::size_t{kBlock}))));
    for (Index i = 0; i < kBlock; i += Index{sizeof(Codes)})
      store(words + i / 4, load<Codes>(codes + i) ^ flipped);
  } else {
#pragma GCC unroll 4
    for (Index i = 0; i < kBlock; i += kByteRun)
      store(words + i / 2, widen_bytes(load<Shorts>(codes + i)));
  }
}

/// Past the last key, it reads that key again.
template <DType kType>
void load_keys(const Source& keys, Index first_key, const Range blocks, KeyBlocks& target) {
  using Half = std::uint8_t __attribute__((vector_size(kBlock / 2)));
  alignas(kCacheLine) std::array<std::uint16_t, kBlocks * kKeys> scales{};
  for (Index key = 0; key < kKeys; ++key) {
    const std::byte* block =
        keys.rows[std::min(first_key + key, keys.count - 1)] + blocks.begin * block_bytes(kType);
    for (Index b = 0; b < blocks.size(); ++b, block += block_bytes(kType)) {
      scales[b * kKeys + key] = read<std::uint16_t>(block);
      const std::byte* codes = block + kScaleBytes;
      std::array<Half, 2> halves;
      if constexpr (kType == DType::kInt4) {
        const auto both = load<Half>(codes);
        halves = {(both & 15) - kNibbleOffset, (both >> 4) - kNibbleOffset};
        codes = reinterpret_cast<const std::byte*>(halves.data());
      }
      store_words(codes, kWeightOffset, target.words[b][key].data());
    }
  }
  for (Index i = 0; i < blocks.size() * kKeys; i += kLanes)
    store(&target.scales[i], from_float16(load<Shorts>(&scales[i])));
}

/// One block of a vector of queries.
struct QueryBlock {
  std::array<std::array<float, kLanes>, kBlockWords> words;
  std::array<std::int32_t, kLanes> start;  ///< Of the sums. It cancels kWeightOffset.
  std::array<float, kLanes> step;          ///< The value that code 1 stands for
};

constexpr Index kQueryWords = sizeof(QueryBlock) / sizeof(Vec);

/// Unrolled further, separate multiplications and additions would be reordered and spilled.
constexpr int kUnrolledWords = kIntegersPerWord == 4 ? kBlockWords : 1;

/// Adds the products of `blocks` blocks to scores[key][pitch], for kVectors vectors of queries,
/// whose blocks are `apart`.
template <Index kVectors>
[[gnu::noinline]] void add_scores(const KeyBlocks& keys, Index blocks, const QueryBlock* queries,
                                  Index apart, float* scores, Index pitch, Prefetcher& shared) {
  using Signed = std::int32_t __attribute__((vector_size(sizeof(Vec))));
  constexpr std::uint32_t kRaised = kWeightOffset * 0x01010101U;
  constexpr int kRequests = kKeys / 2;
  const auto for_each = [](const auto& body) __attribute__((always_inline)) {
#pragma GCC unroll 16
    for (Index i = 0; i < kKeys * kVectors; ++i) body(i, i / kVectors, i % kVectors);
  };
  Prefetcher ahead = shared;
  const Index stride = ahead.stride_for(kKeys * kVectors * kQueryWords / kRequests);
  std::array<Vec, kKeys * kVectors> totals;
  for_each(
      [&](Index i, Index key, Index v) { totals[i] = load(scores + key * pitch + v * kLanes); });
  for (Index b = 0; b < blocks; ++b, ++queries) {
    ahead.steps<kRequests>(stride);
    std::array<Bits, kKeys * kVectors> sums;
    for_each(
        [&](Index i, Index /*key*/, Index v) { sums[i] = load<Bits>(&queries[v * apart].start); });
#pragma GCC unroll kUnrolledWords
    for (Index word = 0; word < kBlockWords; ++word) {
      for_each([&](Index i, Index key, Index v) {
        // `dot_integers` raises these codes itself, so the compiler drops both flips.
        const Bits codes = bits_of(splat(keys.words[b][key][word])) ^ kRaised;
        sums[i] = dot_integers(load(&queries[v * apart].words[word]), from_bits(codes), sums[i]);
      });
    }
    for_each([&](Index i, Index key, Index v) {
      const Vec sum = __builtin_convertvector(std::bit_cast<Signed>(sums[i]), Vec);
      totals[i] =
          fma(sum * load(&queries[v * apart].step), splat(keys.scales[b * kKeys + key]), totals[i]);
    });
  }
  for_each(
      [&](Index i, Index key, Index v) { store(scores + key * pitch + v * kLanes, totals[i]); });
  shared = ahead;
}

void round_query(DType dtype, const std::byte* values, float power, Index lane,
                 QueryBlock& target) {
  std::array<std::int8_t, kBlock> codes;
  std::array<float, kBlockWords> words;
  auto* const bytes = reinterpret_cast<std::byte*>(codes.data());
  target.step[lane] = round_to_int8(dtype, values, kBlock, bytes) * power;
  target.start[lane] = -kWeightOffset * std::accumulate(codes.begin(), codes.end(), 0);
  store_words(bytes, 0, words.data());
  for (Index word = 0; word < kBlockWords; ++word) store(&target.words[word][lane], words[word]);
}

/// Returns the blocks of the vector of queries that holds `row`.
QueryBlock* queries_at(const Band& band, QuerySpan span, Index row, Index blocks) {
  return reinterpret_cast<QueryBlock*>(span.in(band)) + row / kLanes * blocks;
}

class BlockScorer final : public Scorer {
 public:
  [[nodiscard]] Index load_queries(const Block& block, QuerySpan span, float power) const override {
    const DType dtype = block.shape.query_dtype;
    const Index blocks = block.shape.key_widths[span.index] / kBlock;
    for (const Band& band : block.bands) {
      std::fill_n(queries_at(band, span, band.pitch - 1, blocks), blocks, QueryBlock{});
      for (Index row = 0; row < band.rows; ++row) {
        const std::byte* values = block.rows->values[span.index][band.first_row + row];
        QueryBlock* target = queries_at(band, span, row, blocks);
        for (Index b = 0; b < blocks; ++b)
          round_query(dtype, values + bytes_of(dtype, b * kBlock), power, row % kLanes, target[b]);
      }
    }
    return blocks * kQueryWords;
  }

  void score(const Block& block, QuerySpan span, const Spans& keys,
             Prefetcher& ahead) const override {
    const Source& own = keys[span.index];
    const Index count = own.width / kBlock;
    const auto load_some =
        own.dtype == DType::kInt4 ? load_keys<DType::kInt4> : load_keys<DType::kInt8>;
    for (const Band& band : block.bands) {
      if (span.word == 0) std::fill_n(band.scores, round_up(band.keys, kKeys) * band.pitch, 0);
    }
    KeyBlocks loaded;
    for (Index first = 0; first < count; first += kBlocks) {
      const Range blocks{first, std::min(first + kBlocks, count)};
      for (Index key = 0; key < own.count; key += kKeys) {
        load_some(own, key, blocks, loaded);
        for (const Band& band : block.bands) {
          for (Index row = 0; key < band.keys && row < band.pitch; row += Index{2} * kLanes) {
            const auto add = band.pitch - row > kLanes ? add_scores<2> : add_scores<1>;
            add(loaded, blocks.size(), queries_at(band, span, row, count) + first, count,
                band.scores + key * band.pitch + row, band.pitch, ahead);
          }
        }
      }
    }
  }
};

constexpr BlockScorer kBlockScorer{};

}  // namespace

const Scorer& block_scorer() { return kBlockScorer; }

}  // namespace latenta::cpu::LATENTA_ISA
