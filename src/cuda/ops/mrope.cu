// A thread takes eight frequencies of a few heads of one token, so that it loads their angles once.
#include "core/sections.hpp"
#include "cuda/gpu.hpp"
#include "cuda/load/rows.cuh"
#include "cuda/ops/kernels.hpp"

namespace latenta::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kHeads = 4;

struct Mrope {
  Strided q;
  Strided k;
  Strided positions;
  Strided cos_sin;
  Sections sections;
  Index tokens;
  Index table_rows;
  Index q_heads;
  Index heads;  ///< Of both; k's follow q's
  int pairs;
  int across;  ///< Threads along a head
  int down;    ///< And along the heads
  bool adjacent;
  std::int32_t* error_word;
};

struct Angles {
  Floats<8> cos;
  Floats<8> sin;
};

/// All are NaN if one of the token's positions lies outside the table.
LATENTA_DEVICE Angles load_angles(const Mrope& m, Index token, int first) {
  Index positions[3];
  bool known = true;
#pragma unroll
  for (int row = 0; row < 3; ++row) {
    positions[row] = m.positions.index(row, token);
    known &= positions[row] >= 0 && positions[row] < m.table_rows;
  }
  if (!known) report(m.error_word, BadIndex::kMropePosition);
  Angles angles;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = m.sections.row_of(first + i);
    const bool real = known && first + i < m.pairs;
    const std::byte* source = m.cos_sin.at(!real      ? 0
                                           : row == 0 ? positions[0]
                                           : row == 1 ? positions[1]
                                                      : positions[2]);
    angles.cos.at[i] = real ? load_value(m.cos_sin.dtype, source, first + i) : kNaN;
    angles.sin.at[i] = real ? load_value(m.cos_sin.dtype, source, m.pairs + first + i) : kNaN;
  }
  return angles;
}

/// The eight pairs lie in two runs of eight channels.
LATENTA_DEVICE void rotate_eight(const Mrope& m, const Angles& angles, int first, std::byte* row) {
  const int starts[2] = {m.adjacent ? 2 * first : first,
                         m.adjacent ? 2 * first + 8 : m.pairs + first};
  const int ends[2] = {m.adjacent ? 2 * m.pairs : m.pairs, 2 * m.pairs};
  Floats<8> runs[2] = {load_eight(m.q.dtype, row, starts[0], ends[0]),
                       load_eight(m.q.dtype, row, starts[1], ends[1])};
  if (m.adjacent) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int even = i % 4 * 2;
      turn(runs[i / 4].at[even], runs[i / 4].at[even + 1], angles.cos.at[i], angles.sin.at[i]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      turn(runs[0].at[i], runs[1].at[i], angles.cos.at[i], angles.sin.at[i]);
  }
  store_eight(m.q.dtype, row, starts[0], ends[0], runs[0]);
  store_eight(m.q.dtype, row, starts[1], ends[1], runs[1]);
}

__global__ void __launch_bounds__(kThreads, 6) mrope_kernel(const __grid_constant__ Mrope m) {
  const Index group = grid_thread() / m.across;
  const Index token = group / m.down;
  if (token >= m.tokens) return;
  const auto first = static_cast<int>(grid_thread() - group * m.across) * 8;
  const Angles angles = load_angles(m, token, first);
  for (Index head = group - token * m.down; head < m.heads; head += m.down) {
    rotate_eight(m, angles, first,
                 head < m.q_heads ? m.q.at(token, head) : m.k.at(token, head - m.q_heads));
  }
}

void run(const MropeArgs& args, const Launch& launch) {
  const Index tokens = args.q.shape[0];
  const Index heads = args.q.shape[1] + (args.k ? args.k->shape[1] : 0);
  const Index pairs = args.cos_sin.shape[1] / 2;
  const Gpu gpu(launch);
  // With few tokens, latency counts for more than the angles' loads.
  const bool few = decide(tokens * heads < Index{64} * gpu.limits().multiprocessors);
  const Mrope mrope{.q = Strided(args.q),
                    .k = Strided(args.k),
                    .positions = Strided(three_rows(args.positions)),
                    .cos_sin = Strided(args.cos_sin),
                    .sections = Sections(args),
                    .tokens = tokens,
                    .table_rows = args.cos_sin.shape[0],
                    .q_heads = args.q.shape[1],
                    .heads = heads,
                    .pairs = static_cast<int>(pairs),
                    .across = static_cast<int>(ceil_div(pairs, 8)),
                    .down = static_cast<int>(ceil_div(heads, few ? 1 : kHeads)),
                    .adjacent = args.pairing == Pairing::kAdjacent,
                    .error_word = gpu.error_word()};
  gpu.run(mrope_kernel, {ceil_div(tokens * mrope.down * mrope.across, kThreads), kThreads}, mrope);
}

}  // namespace

constinit const Kernel<MropeArgs> kMrope{run};

}  // namespace latenta::cuda
