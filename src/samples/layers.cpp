// The small kernels that only the layers call. Most samples have seven tokens in three sequences.
#include <array>
#include <bit>

#include "samples/samples.hpp"

namespace latenta {
namespace {

constexpr Index kStepTokens = 7;
constexpr std::array<Index, 3> kStepLengths{13, 2, 8};
constexpr std::array<Index, 4> kStepOffsets{0, 2, 4, kStepTokens};

template <std::size_t kSize>
TensorView listed(Sample& s, DType dtype, const std::array<Index, kSize>& entries) {
  return s.indices(dtype, {kSize}, [&](Index i) { return entries.at(i); });
}

TensorView step_result(Sample& s) { return s.result(DType::kInt64, {kStepTokens}); }

}  // namespace

CountArgs sample_of(const CountArgs& real, Sample& s) {
  return {.source = s.list(real.source, {5, 6, 9, 9, 30}),
          .first = -2,
          .step = 3,
          .out = s.result(DType::kInt64, {5}),
          .most = 9};
}

VisibleKeysArgs sample_of(const VisibleKeysArgs& real, Sample& s) {
  return {.seq_lens = listed(s, real.seq_lens.dtype, kStepLengths),
          .offsets = listed(s, real.offsets.dtype, kStepOffsets),
          .causal = s.note(real.causal),
          .top_k = 7,
          .visible = step_result(s),
          .counts = step_result(s),
          .scored = s.result(DType::kInt64, {3}),
          .rate = 2,
          .keys = step_result(s)};
}

ExpandGroupsArgs sample_of(const ExpandGroupsArgs& real, Sample& s) {
  return {.groups = s.list(real.groups.dtype, {1, 3, 0, -1}).split(0, 2),
          .visible = s.list(real.visible.dtype, {14, 4}),
          .rate = 3,
          .out = s.result(DType::kInt32, {2, 8})};
}

ScaleHeadsArgs sample_of(const ScaleHeadsArgs& real, Sample& s) {
  constexpr Index kWidth = 70;
  const bool gates_each = s.note(real.gates && real.gates->shape[2] > 1);
  ScaleHeadsArgs args{.heads = s.changed(s.values(real.heads.dtype, {kStepTokens, 3, kWidth})),
                      .gates = s.values(real.gates, {kStepTokens, 3, gates_each ? kWidth : 1}, 1),
                      .query_scale = s.scales(real.query_scale, {kStepTokens}, 1),
                      .factor = 1.5F};
  if (s.has(real.head_scaling) && real.head_scaling) {
    args.head_scaling = {s.values(real.head_scaling->slope.dtype, {3}, -3),
                         s.values(real.head_scaling->bias.dtype, {3})};
  }
  return args;
}

IndexRowsArgs sample_of(const IndexRowsArgs& real, Sample& s) {
  constexpr Index kWidth = 100;
  IndexRowsArgs args{.source = s.values(real.source.dtype, {kStepTokens, 2, kWidth}),
                     .pairing = s.note(real.pairing),
                     .cos_sin = s.values(real.cos_sin, {5, 72}),
                     .positions = s.list(real.positions, {4, -1, 0, 2, 3, 1, 4}),
                     .out = s.result(real.out.dtype, {kStepTokens, 2, kWidth})};
  if (s.has(real.slots) && real.slots) args.slots = sample_slots(real.slots->dtype, s, kStepTokens);
  if (s.has(real.norm) && real.norm) {
    args.norm = {s.values(real.norm->weight.dtype, {kWidth}),
                 s.values(real.norm->bias.dtype, {kWidth})};
  }
  return args;
}

TokenPlacesArgs sample_of(const TokenPlacesArgs& real, Sample& s) {
  return {.seq_lens = listed(s, real.seq_lens.dtype, kStepLengths),
          .offsets = listed(s, real.offsets.dtype, kStepOffsets),
          .rules = {.rate = s.note(real.rules.rate > 0) ? 4 : 0, .window = 5, .state_room = 2},
          .window_sizes =
              s.indices(real.window_sizes, {kStepTokens}, [](Index t) { return t % 5 + 1; }),
          .angles = s.indices(real.angles, {kStepTokens}, [](Index t) { return 20 + t; }),
          .places = s.result(DType::kInt64, {kStepTokens, 8}),
          .entries = s.result(DType::kInt64, {3})};
}

ListSlotsArgs sample_of(const ListSlotsArgs& real, Sample& s) {
  constexpr Index kWidth = 6;
  const TensorView table = s.indices(real.table.dtype, {3, 3}, [](Index i) { return i * 4 % 9; });
  const TensorView pages = TensorView::dense(nullptr, DType::kUInt8, {9, 4});
  return {
      .sequences = s.indices(real.sequences.dtype, {kStepTokens}, [](Index t) { return t % 3; }),
      .table = table,
      .paging = Paging(table, pages, s.note(real.paging.ring)),
      .first = s.indices(real.first, {kStepTokens}, [](Index t) { return 2 * t - 1; }),
      .chosen = s.indices(real.chosen, {kStepTokens, kWidth}, [](Index i) { return i % 13 - 1; }),
      .ends = s.indices(real.ends, {kStepTokens}, [](Index t) { return 2 * t + 3 + t % 4; }),
      .out = s.result(DType::kInt64, {kStepTokens, kWidth}),
      .counts = s.result(real.counts, {kStepTokens})};
}

PoolArgs sample_of(const PoolArgs& real, Sample& s) {
  constexpr Index kWidth = 40;
  const bool overlap = s.note(real.overlap);
  const Index channels = overlap ? 2 * kWidth : kWidth;
  const Index rate = s.note(real.rate > 1) ? 4 : 1;
  const auto member = [&](Index i) {
    const Index t = i / 8;
    const Index b = Index{t >= kStepOffsets[1]} + Index{t >= kStepOffsets[2]};
    const Index later = kStepOffsets.at(b + 1) - 1 - t;
    const TokenPlace place = PlaceRules{.rate = rate}.of(b, kStepLengths.at(b), later, 1);
    return std::bit_cast<std::array<Index, 8>>(place).at(i % 8);
  };
  return {.places = s.indices(DType::kInt64, {kStepTokens, 8}, member),
          .offsets = listed(s, real.offsets.dtype, kStepOffsets),
          .values = s.values(real.values.dtype, {kStepTokens, channels}),
          .gates = s.values(real.gates, {kStepTokens, channels}, 1),
          .bias = s.values(real.bias, {rate, channels}),
          .state = s.values(real.state, {6, 4, 2 * channels}),
          .state_table = s.indices(real.state_table, {3, 2}, [](Index i) { return 5 - i; }),
          .rate = rate,
          .overlap = overlap,
          .out = s.result(DType::kFloat32, {kStepTokens, kWidth})};
}

RankBlocksArgs sample_of(const RankBlocksArgs& real, Sample& s) {
  // Every token sees all blocks, since what follows its last one is unspecified.
  return {.scores = s.values(DType::kFloat32, {3, 20}),
          .visible = s.list(real.visible.dtype, {20, 17, 19}),
          .block_size = 4,
          .out = s.result(DType::kFloat32, {3, 5}),
          .blocks = s.result(DType::kInt64, {3})};
}

KeepBlocksArgs sample_of(const KeepBlocksArgs& real, Sample& s) {
  return {.scores = s.changed(s.values(DType::kFloat32, {2, 19})),
          .kept = s.list(real.kept.dtype, {0, 2, 4, 1, 3, -1}).split(0, 2),
          .block_size = 4};
}

AddNormArgs sample_of(const AddNormArgs& real, Sample& s) {
  const DType dtype = real.source.dtype;
  s.allow(error_bound(dtype));  // The sum is rounded before its norm.
  return {.source = s.values(dtype, {kStepTokens, 70}),
          .addend = s.values(DType::kFloat32, {kStepTokens, 70}),
          .sum = s.result(dtype, {kStepTokens, 70}),
          .norm = {s.values(dtype, {70})},
          .normed = s.result(dtype, {kStepTokens, 70})};
}

GateRowsArgs sample_of(const GateRowsArgs& real, Sample& s) {
  return {.gate = s.values(DType::kFloat32, {kStepTokens, 70}, 2),
          .up = s.values(DType::kFloat32, {kStepTokens, 70}, 2),
          .gating = {.limit = 3},
          .out = s.result(real.out.dtype, {kStepTokens, 70})};
}

AddChosenArgs sample_of(const AddChosenArgs& real, Sample& s) {
  return {.rows = s.values(DType::kFloat32, {3, 70}),
          .choices = s.list(DType::kInt64, {1, 4, 5}),
          .weights = s.values(real.weights.dtype, {kStepTokens, 2}),
          .sums = s.changed(s.values(DType::kFloat32, {kStepTokens, 70}))};
}

}  // namespace latenta
