#include "cpu/ops/kernels.hpp"
#include "cpu/ops/selection.hpp"
#include "cpu/threads/parallel.hpp"

namespace latenta::cpu::LATENTA_ISA {
namespace {

using TopkScratch = Repeated<Selection, Index>;

/// Threads take rows of their own, or share a few long ones.
bool shares_rows(const TopkIndicesArgs& args, const Launch& launch) {
  return args.scores.shape[0] * 8 <= launch.threads || args.scores.shape[0] == 1;
}

int threads_of(const TopkIndicesArgs& args, const Launch& launch) {
  if (shares_rows(args, launch)) return 1;
  return threads_for(static_cast<double>(4 * args.scores.size()), launch.threads);
}

TopkScratch selections_of(Arena& arena, const TopkIndicesArgs& args, const Launch& launch) {
  return {arena, std::min<Index>(threads_of(args, launch), args.scores.shape[0]),
          args.scores.shape[1]};
}

void run(const TopkIndicesArgs& args, const Launch& launch) {
  Arena arena(launch.workspace);
  const TopkScratch scratch = selections_of(arena, args, launch);
  const Index tokens = args.scores.shape[0];
  const auto row_of = [&](Index token) {
    return ScoreRow{args.scores.dtype, args.scores.at(token), index_at(args.lengths, token)};
  };
  if (shares_rows(args, launch)) {
    for (Index token = 0; token < tokens; ++token)
      scratch[0].select_together(row_of(token), args.out, token, launch.threads);
    return;
  }
  Tickets tickets;
  parallel(threads_of(args, launch), [&](int thread) {
    if (thread >= tokens) return;
    for (Index token = tickets.take(); token < tokens; token = tickets.take())
      scratch[thread].select(row_of(token), args.out, token);
  });
}

std::size_t scratch_size(const TopkIndicesArgs& args, const Launch& launch) {
  Arena arena;
  selections_of(arena, args, launch);
  return arena.workspace_size();
}

}  // namespace

constinit const Kernel<TopkIndicesArgs> kTopkIndices{run, scratch_size};

}  // namespace latenta::cpu::LATENTA_ISA
