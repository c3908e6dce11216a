// The micro-kernel for packed weights. They are stored in the order in which it reads them: in
// panels of kPackedColumns columns, with one word of each column after the other. Nothing is laid
// out at run time.
#pragma once

#include "cpu/load/prefetch.hpp"
#include "cpu/matmul/format.hpp"
#include "latenta/project.hpp"

namespace latenta::cpu::LATENTA_ISA {

/// Returns the words of a panel that one step multiplies by many tokens. That piece and the next,
/// which is being prefetched, stay in L2. Each sum goes to memory once in this many multiply-adds.
constexpr Index panel_words(Format format) { return format == Format::kFloat ? 256 : 512; }

/// C[m][n] = sum_k A[m][k] * B[k][n], for one piece of a panel. Each sum runs over k in order.
struct PanelProduct {
  Format format;
  Index rows;
  Index depth;         ///< In values
  const std::byte* a;  ///< Words of `format`
  Index a_pitch;       ///< In bytes
  const std::byte* b;
  DType b_dtype;
  const float* factors;  ///< If set, one for each kWeightBlock values of k
  float* c;
  Index c_pitch;
  bool accumulate;
};

/// With up to this many rows, widening in registers costs less than laying words out.
constexpr Index most_streamed_rows(Format format, DType dtype) {
  if (dtype == DType::kFloat8E4M3) return format == Format::kBFloat16Pair ? 8 : 6;
  return kRegisters == 32 ? 6 : 12;
}

/// This is for few rows, where memory sets the pace. It reads ahead in the panel, and widens in
/// registers.
void stream_panel(const PanelProduct& product);

/// This is for many rows. It widens the piece once into `buffer` if it must, and prefetches the
/// piece at `next`. Between its tiles, it prefetches the lines that `results` will be written to.
void multiply_panel(const PanelProduct& product, const std::byte* next, float* buffer,
                    Prefetcher& results);

/// Returns the piece as words of the product's format, either in place or widened into `buffer`.
const std::byte* words_of_panel(const PanelProduct& product, float* buffer);

}  // namespace latenta::cpu::LATENTA_ISA
