#include "format/row_format.hpp"

#include <algorithm>

namespace latenta {
namespace {

bool is_unbroken(const Part& part) { return part.codes.gap == 0; }

bool is_in_whole_strips(const Part& part) {
  return part.width == 0 || (part.codes.pitch == kStrip && part.codes.lead == 0 &&
                             bytes_of(part.storage, part.width) % kStrip == 0);
}

}  // namespace

Reader classify(const RowFormat& format) {
  const Part& latent = format.parts[0];
  const Part& rope = format.parts[1];
  const bool fits =
      format.count == 2 && latent.role == Role::kLatent && rope.role == Role::kRope &&
      rope.storage == format.dtype &&
      (std::ranges::all_of(format, is_unbroken) || std::ranges::all_of(format, is_in_whole_strips));
  if (fits && latent.storage == format.dtype) return Reader::kValues;
  const bool is_scaled = is_quantised(latent.storage) && latent.groups > 0 &&
                         latent.scale == DType::kFloat32 && latent.scale_interleave == 1;
  return fits && is_scaled ? Reader::kScaledCodes : Reader::kParts;
}

bool is_in_ggml_blocks(const RowFormat& format) {
  const Part& latent = format.parts[0];
  const Part& rope = format.parts[1];
  const auto fits = [&](const Part& part) {
    return part.storage == latent.storage && part.block_step == block_bytes(part.storage) &&
           part.codes.data == part.scales.data + kScaleBytes &&
           part.codes.pitch == part.scales.pitch;
  };
  return format.count == 2 && latent.role == Role::kLatent && rope.role == Role::kRope &&
         fits(latent) && (rope.width == 0 || fits(rope));
}

DType exact_dtype_of(const RowFormat& format) {
  // A code has at most 8 significant bits, as bfloat16 does. A float code and an e4m3 scale have at
  // most 4 each.
  const auto fits = [](const Part& part) {
    if (!is_code(part.storage)) return part.storage == DType::kBFloat16;
    return part.groups == 0 || part.scale == DType::kFloat8E8M0 ||
           (part.scale == DType::kFloat8E4M3 && part.storage != DType::kInt8);
  };
  const bool narrow = format.dtype == DType::kBFloat16 && std::ranges::all_of(format, fits);
  return narrow ? DType::kBFloat16 : DType::kFloat32;
}

}  // namespace latenta
