#include <gtest/gtest.h>

#include "cuda/tiles.hpp"

namespace latenta::cuda {
namespace {

struct Card {
  const char* architecture;
  DeviceLimits limits;
};

// Shared memory as the CUDA programming guide gives it for each compute capability.
constexpr DeviceLimits kA100{108, 163 << 10, 164 << 10};
constexpr DeviceLimits kH100{132, 227 << 10, 228 << 10};
constexpr DeviceLimits kRtx4090{128, 99 << 10, 100 << 10};
constexpr std::array kCards{
    Card{"sm_80", kA100},
    Card{"sm_86", {82, 99 << 10, 100 << 10}},
    Card{"sm_89", kRtx4090},
    Card{"sm_90", kH100},
    Card{"sm_100", {148, 227 << 10, 228 << 10}},
    Card{"sm_120", {170, 99 << 10, 100 << 10}},
};

class OnEveryCard : public testing::TestWithParam<Card> {};

INSTANTIATE_TEST_SUITE_P(Tiles, OnEveryCard, testing::ValuesIn(kCards),
                         [](const auto& each) { return each.param.architecture; });

/// Fails the test if there is none.
AttentionChoice chosen(const AttentionNeeds& needs, const DeviceLimits& limits) {
  const std::optional<AttentionChoice> choice = choose_attention(needs, limits);
  EXPECT_TRUE(choice.has_value());
  return choice.value_or(AttentionChoice{});
}

void expect_tile_that_runs(const AttentionNeeds& needs, const DeviceLimits& limits) {
  const AttentionChoice choice = chosen(needs, limits);
  const AttentionTile& tile = kAttentionTiles.at(choice.tile);
  const int bytes = tile.shared_bytes(choice.stages);
  EXPECT_LE(bytes, limits.shared_per_block);
  EXPECT_GE(choice.resident, 1);
  EXPECT_LE(choice.resident * (bytes + 1024), limits.shared_per_multiprocessor);
  EXPECT_LE(choice.resident, tile.resident);  // Its launch bounds leave registers for so many.
  EXPECT_EQ(tile.stored, needs.stored);
  EXPECT_EQ(tile.latent, needs.latent);
  EXPECT_GE(tile.depth, needs.key_widths[0] + needs.key_widths[1]);
  EXPECT_GE(tile.width, needs.value_width);
}

TEST_P(OnEveryCard, AttentionGetsATileThatFits) {
  for (const Index rows : {1, 16, 17, 64, 128, 100'000}) {
    for (Index width = 0; width <= 512; width += 8) {
      for (const Index rope : {0, 32, 64}) {
        for (const Stored stored : {Stored::kValues, Stored::kScaled, Stored::kParts})
          expect_tile_that_runs({true, {width, rope}, width, rows, stored}, GetParam().limits);
        if (width + rope > 256) continue;
        for (const Index value : {8, 128, 256}) {
          expect_tile_that_runs({false, {width, rope}, value, rows}, GetParam().limits);
        }
      }
    }
  }
}

TEST_P(OnEveryCard, ProductsGetATileThatFits) {
  for (const Index tokens : {1, 16, 17, 65, 5000}) {
    for (const Index heads : {1, 128}) {
      for (const bool dense_along_k : {false, true}) {
        const int index =
            choose_gemm({tokens, heads, 512, dense_along_k}, GetParam().limits).value_or(-1);
        EXPECT_LE(kGemmTiles.at(index).shared_bytes(), GetParam().limits.shared_per_block);
        EXPECT_TRUE(kGemmTiles.at(index).takes(dense_along_k));
      }
    }
  }
}

TEST(Tiles, DeepSeekGetsAsManyRowsAsTheCardHolds) {
  const auto rows_for = [](Index heads, const DeviceLimits& limits) {
    return kAttentionTiles.at(chosen({true, {512, 64}, 512, heads}, limits).tile).rows();
  };
  EXPECT_EQ(rows_for(16, kH100), 16);
  EXPECT_EQ(rows_for(32, kH100), 32);
  EXPECT_EQ(rows_for(128, kH100), 64);
  EXPECT_EQ(rows_for(128, kA100), 64);
  EXPECT_EQ(rows_for(128, kRtx4090), 32);
  EXPECT_EQ(chosen({true, {512, 64}, 512, 16}, kA100).resident, 2);
}

TEST(Tiles, CodesGetAsManyRowsAsValuesWhereTheyFit) {
  for (const Stored stored : {Stored::kScaled, Stored::kParts}) {
    for (const DeviceLimits& limits : {kA100, kH100})
      EXPECT_EQ(kAttentionTiles.at(chosen({true, {512, 64}, 512, 128, stored}, limits).tile).rows(),
                64);
  }
}

TEST(Tiles, GroupedQueryDecodeGetsOneWarpsRows) {
  for (const Index width : {64, 128, 256})
    EXPECT_EQ(kAttentionTiles.at(chosen({false, {width, 0}, width, 8}, kA100).tile).rows(), 16);
}

TEST(Tiles, WhatIsTooWideOrDoesNotFitGoesToTheGeneralKernels) {
  EXPECT_FALSE(choose_attention({true, {768, 0}, 768, 12}, kH100));
  EXPECT_FALSE(choose_attention({true, {512, 72}, 512, 16}, kH100));
  EXPECT_FALSE(choose_attention({false, {256, 8}, 64, 16}, kH100));
  constexpr DeviceLimits kTiny{4, 40 << 10, 40 << 10};
  EXPECT_FALSE(choose_attention({true, {512, 64}, 512, 16}, kTiny));
  EXPECT_FALSE(choose_gemm({1, 1, 512, true}, kTiny));
}

}  // namespace
}  // namespace latenta::cuda
