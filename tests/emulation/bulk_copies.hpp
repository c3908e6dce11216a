// Hopper's TMA: tensor maps, copies of their boxes, and the arrival barriers that count them.
//
// A copy spoils its target at once, and lands only when a thread waits for its phase. No warp can
// go on while another waits, so it is an error to wait before all arrivals have been made.
#pragma once

#include "emulator.hpp"

namespace emulation {

/// This is cuTensorMapEncodeTiled, for 16-bit values under the swizzle of 128 bytes.
int encode_tiled(void* map, int type, std::uint32_t rank, void* data, const std::uint64_t* sizes,
                 const std::uint64_t* strides, const std::uint32_t* box, const std::uint32_t* steps,
                 int interleave, int swizzle, int promotion, int fill);

// For the thread that runs now.

void create_arrivals(int offset, int count, Site site);
void arrive_and_announce(int offset, int bytes, Site site);
void copy_box(int target, const void* map, std::array<int, 4> corner, int arrivals, Site site);
void wait_for_arrivals(int offset, unsigned parity, Site site);

// For the scheduler.

void forget_arrivals();
bool has_boxes_in_flight();

}  // namespace emulation
