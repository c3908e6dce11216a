// Brings whole tiles of a paged 16-bit cache in by TMA, with four threads. A tile that is cut
// short, or does not start at a box, takes the usual loader, so padding is never read.
#pragma once

#include "cuda/attention/attention_loader.cuh"
#include "cuda/hopper/ptx.cuh"

namespace latenta::cuda {

struct MappedAttention {
  TensorMap latent;
  TensorMap rope;
  Attention attention;
};

template <typename Shape>
class BoxLoader {
 public:
  /// The whole block calls it before its first task.
  LATENTA_DEVICE static void create() {
    if (thread_id() < Shape::kStages) create_arrivals(kFirstArrivals + 8 * thread_id(), kBoxes);
  }

  /// `phases` has a bit for each stage, starts as zero, and is kept from one task to the next.
  LATENTA_DEVICE BoxLoader(const MappedAttention& call, const Task& task, unsigned& phases)
      : call_(call), task_(task), phases_(phases) {
    look_up(task.first_key);
  }

  /// As in KeyLoader.
  LATENTA_DEVICE void start(int first, int stage) {
    if (!is_boxed(first))
      return KeyLoader<Shape>(call_.attention, task_, first).start(first, stage);
    if (thread_id() < kBoxes) copy_own_box(first + kBoxRows * thread_id(), stage);
    look_up(first + Shape::kKeys);
    commit_copies();
  }

  template <DType kType>
  LATENTA_DEVICE void widen(int /*stage*/) const {}

  /// Every thread calls it before its products read the tile.
  LATENTA_DEVICE void await(int first, int stage) {
    if (!is_boxed(first)) return;
    wait_for_arrivals(arrivals(stage), phases_ >> Shape::number_of(stage) & 1);
    phases_ ^= 1 << Shape::number_of(stage);
  }

 private:
  using Tile = Shape::KeyTile;
  static constexpr int kFirstArrivals = Shape::kFirstScale;  ///< These keys have no scales.
  static constexpr int kBoxes = Shape::kKeys / kBoxRows;

  LATENTA_DEVICE static int arrivals(int stage) {
    return kFirstArrivals + 8 * Shape::number_of(stage);
  }

  [[nodiscard]] LATENTA_DEVICE bool is_boxed(int first) const {
    return first % kBoxRows == 0 && first + Shape::kKeys <= task_.end_key;
  }

  LATENTA_DEVICE void look_up(int first) {
    if (thread_id() < kBoxes && is_boxed(first))
      page_ = Page(call_.attention.places, task_.sequence, first + kBoxRows * thread_id());
  }

  LATENTA_DEVICE void copy_own_box(int key, int stage) const {
    const KeyPlaces& places = call_.attention.places;
    constexpr int kBytes = kBoxRows * Tile::kPitch;
    const int target = stage + thread_id() * kBytes;
    const bool exists = page_.exists(places);
    arrive_and_announce(arrivals(stage), exists ? kBytes : 0);
    if (exists) {
      const auto page = static_cast<int>(page_.low);
      const auto row = static_cast<int>(page_.place(places, key)[1]);
      copy_box(target, call_.latent, page, row, arrivals(stage));
      copy_box(target + Tile::offset(0, Shape::kWidth / kChunkValues), call_.rope, page, row,
               arrivals(stage));
      return;
    }
    Page::report_missing(call_.attention);
#pragma unroll 1
    for (int at = 0; at < kBytes; at += kChunk)
      *shared_at<Words>(target + at) = {{~0U, ~0U, ~0U, ~0U}};
  }

  const MappedAttention& call_;
  const Task& task_;
  unsigned& phases_;
  Page page_;
};

}  // namespace latenta::cuda
