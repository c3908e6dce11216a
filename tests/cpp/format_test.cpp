// The classifier picks a reader from where a row's bytes are stored, and not from its spelling.
#include <gtest/gtest.h>

#include <array>

#include "format/cache.hpp"

namespace latenta::test {
namespace {

/// Describes two pages of four rows of 192 bytes.
Cache described(const RowPartList& parts) {
  alignas(16) static const std::array<std::byte, std::size_t{2} * 4 * 192> kPages{};
  return Cache({.latent = TensorView::dense(kPages.data(), DType::kUInt8, {2, 4, 192}),
                .rope = TensorView::dense(nullptr, DType::kBFloat16, {2, 4, 0}),
                .parts = parts});
}

TEST(Classifier, PartsTakeAFastReaderThatFits) {
  const RowPart values{.width = 64, .codes = {0, 192, 0}};
  const RowPart rope{.width = 16, .codes = {0, 192, 160}, .is_rope = true};
  RowPart codes{128, DType::kInt8, {0, 192, 0}, 4, DType::kFloat32, {0, 192, 128}};
  EXPECT_EQ(described({values}).reader, Reader::kValues);
  EXPECT_EQ(described({values, rope}).reader, Reader::kValues);
  EXPECT_EQ(described({codes, rope}).reader, Reader::kScaledCodes);
  EXPECT_EQ(described({rope}).reader, Reader::kParts);
  EXPECT_EQ(described({{64, DType::kFloat16, {0, 192, 0}}}).reader, Reader::kParts);
  codes.scale_interleave = 2;
  EXPECT_EQ(described({codes, rope}).reader, Reader::kParts);
  codes.scale_interleave = 1;
  codes.scale = DType::kFloat8E8M0;  // Writes would choose other scales.
  EXPECT_EQ(described({codes, rope}).reader, Reader::kParts);
}

TEST(Classifier, StripsAreAPropertyOfAPlace) {
  const RowPart latent{.width = 64, .codes = {0, 32, 0}};
  const Cache strips = described({latent, {.width = 16, .codes = {128, 32, 0}, .is_rope = true}});
  EXPECT_EQ(strips.reader, Reader::kValues);
  EXPECT_EQ(strips.gap(), 3 * 32);
  EXPECT_EQ(strips.latent().code_offset(17), 4 * 32 + 2);
  // The fast readers know only strips of 32 bytes, and one gap for the latent and the rope.
  EXPECT_EQ(described({{.width = 64, .codes = {0, 64, 0}}}).reader, Reader::kParts);
  EXPECT_EQ(described({latent, {.width = 32, .codes = {128, 64, 0}, .is_rope = true}}).reader,
            Reader::kParts);
}

}  // namespace
}  // namespace latenta::test
