#include <algorithm>
#include <array>

#include "core/arena.hpp"
#include "core/sections.hpp"
#include "cpu/load/prefetch.hpp"
#include "cpu/ops/kernels.hpp"
#include "cpu/ops/rope.hpp"
#include "cpu/threads/parallel.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

/// Frequencies in one pass over the heads. Their angles then fit the stack, and a call for one
/// token is spared the cost of a workspace.
constexpr Index kFrequencies = 256;

/// The rows of the tokens this far ahead are prefetched.
constexpr Index kTokensAhead = 1;

struct alignas(kCacheLine) Angles {
  std::array<float, kFrequencies> cos;
  std::array<float, kFrequencies> sin;
};

/// `rows` names each frequency's row of positions, as floats.
void load_angles(const TensorView& cos_sin, const TensorView& positions, Index token,
                 Range frequencies, const float* rows, Angles& angles) {
  with_dtype(cos_sin.dtype, [&]<DType kType>() {
    const Index pairs = cos_sin.shape[1] / 2;
    std::array<const std::byte*, 3> sources{};
    for (int row = 0; row < 3; ++row)
      sources[row] = cos_sin.at(index_at(positions, row, token), frequencies.begin);
    for (Index i = 0; i < frequencies.size(); i += kLanes) {
      const Vec row = load(rows + i);
      const auto blend = [&](Index at) {
        const auto from = [&](int source) {
          return load_values<kType>(sources[source] + at * size_of(kType), frequencies.size() - i);
        };
        return row == 0 ? from(0) : row == 1 ? from(1) : from(2);
      };
      store(&angles.cos[i], blend(i));
      store(&angles.sin[i], blend(pairs + i));
    }
  });
}

/// Positions may jump about the table.
void prefetch_angles(const TensorView& cos_sin, const TensorView& positions, Index token) {
  for (int row = 0; row < 3; ++row) {
    const std::byte* source = cos_sin.at(index_at(positions, row, token));
    for (Index at = 0; at < cos_sin.shape[1] * size_of(cos_sin.dtype); at += kCacheLine)
      __builtin_prefetch(source + at);
  }
}

/// By value: stores to the heads could alias anything that is behind a reference.
template <DType kType>
void rotate_heads(const TensorView& heads, Index token, Index width,
                  const Rotation<kType> rotation) {
  const Index count = heads.shape[1];
  const Index stride = heads.strides[1] * size_of(kType);
  const Index ahead =
      token + kTokensAhead < heads.shape[0] ? kTokensAhead * heads.strides[0] * size_of(kType) : 0;
  std::byte* first = heads.at(token);
  for (Index head = 0; head < count; ++head) {
    std::byte* row = first + head * stride;
    prefetch_row(row + ahead, width * size_of(kType));
    rotation.apply(row);
  }
}

void run(const MropeArgs& args, const Launch& launch) {
  const Sections sections(args);
  const TensorView positions = three_rows(args.positions);
  const Index pairs = args.cos_sin.shape[1] / 2;
  const int threads = threads_for(
      static_cast<double>(args.q.size() + (args.k ? args.k->size() : 0)), launch.threads);
  for (Index first = 0; first < pairs; first += kFrequencies) {
    const Range frequencies{first, std::min(first + kFrequencies, pairs)};
    std::array<float, kFrequencies> rows{};
    for (Index i = 0; i < frequencies.size(); ++i)
      rows[i] = static_cast<float>(sections.row_of(first + i));
    parallel_for(args.q.shape[0], threads, [&](Index token, int /*thread*/) {
      Angles angles;
      load_angles(args.cos_sin, positions, token, frequencies, rows.data(), angles);
      if (token + 1 < args.q.shape[0]) prefetch_angles(args.cos_sin, positions, token + 1);
      with_dtype(args.q.dtype, [&]<DType kType>() {
        const Rotation<kType> rotation(args.pairing == Pairing::kAdjacent, pairs, frequencies,
                                       angles.cos.data(), angles.sin.data());
        rotate_heads(args.q, token, 2 * pairs, rotation);
        if (args.k) rotate_heads(*args.k, token, 2 * pairs, rotation);
      });
    });
  }
}

}  // namespace

constinit const Kernel<MropeArgs> kMrope{run};

}  // namespace latenta::cpu::LATENTA_ISA
