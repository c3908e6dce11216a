// After the PTX manual's sections on mbarrier and on tensor copies, and the driver's manual.
#include "bulk_copies.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

#include "warpgroups.hpp"

namespace emulation {
namespace {

constexpr int kRank = 4;
constexpr int kInvalidValue = 1;

struct Map {
  const std::byte* data;
  std::array<std::uint64_t, kRank> sizes;
  std::array<std::uint64_t, kRank> strides;
  std::array<std::uint32_t, kRank> box;
};
static_assert(sizeof(Map) <= 128);

struct Box {
  int target;
  std::vector<std::byte> bytes;
};

struct Arrivals {
  int count;
  int arrived = 0;
  std::ptrdiff_t missing = 0;  ///< Bytes that were announced, less those that were copied
  unsigned parity = 0;         ///< Of the phase that is under way
  std::vector<Box> boxes{};
};

std::map<int, Arrivals> all;  // NOLINT(bugprone-throwing-static-initialization)

Arrivals& arrivals_at(int offset, Site site) {
  const auto found = all.find(offset);
  if (found == all.end()) fail("an arrival barrier was not created before", site);
  return found->second;
}

}  // namespace

int encode_tiled(void* map, int type, std::uint32_t rank, void* data, const std::uint64_t* sizes,
                 const std::uint64_t* strides, const std::uint32_t* box, const std::uint32_t* steps,
                 int interleave, int swizzle, int promotion, int fill) {
  bool valid = reinterpret_cast<std::uintptr_t>(map) % 64 == 0 &&
               reinterpret_cast<std::uintptr_t>(data) % 16 == 0 && type == 1 && rank == kRank &&
               interleave == 0 && swizzle == 3 && promotion <= 3 && fill == 0 && box[0] == 64;
  Map own{static_cast<const std::byte*>(data), {}, {2}, {}};
  for (int i = 0; valid && i < kRank; ++i) {
    own.sizes[i] = sizes[i];
    own.box[i] = box[i];
    if (i > 0) own.strides[i] = strides[i - 1];
    valid = sizes[i] > 0 && sizes[i] <= 1ULL << 32 && box[i] > 0 && box[i] <= 256 &&
            steps[i] == 1 && (i == 0 || (own.strides[i] % 16 == 0 && own.strides[i] < 1ULL << 40));
  }
  std::memcpy(map, &own, sizeof own);
  return valid ? 0 : kInvalidValue;
}

void create_arrivals(int offset, int count, Site site) {
  if (!is_shared_chunk(offset, 8) || !all.try_emplace(offset, Arrivals{count}).second)
    fail("an arrival barrier is misplaced, or created twice, at", site);
}

void arrive_and_announce(int offset, int bytes, Site site) {
  Arrivals& own = arrivals_at(offset, site);
  if (++own.arrived > own.count) fail("a phase began before anyone waited for the last, at", site);
  own.missing += bytes;
}

void copy_box(int target, const void* given, std::array<int, kRank> corner, int arrivals,
              Site site) {
  Map map{};
  std::memcpy(&map, given, sizeof map);
  const std::size_t lines = std::size_t{map.box[1]} * map.box[2] * map.box[3];
  Box box{target, std::vector<std::byte>(128 * lines)};
  if (target < 0 || target % 128 != 0 || target + box.bytes.size() > place.shared.size())
    fail("TMA has a misaligned or outside target at", site);
  for (std::size_t line = 0; line < lines; ++line) {
    const std::byte* source = map.data;
    std::size_t rest = line;
    for (int i = 0; i < kRank; ++i) {
      const std::uint64_t index =
          corner[i] + (i > 0 ? std::exchange(rest, rest / map.box[i]) % map.box[i] : 0);
      // Hardware would fill in zeros, which no kernel here relies on.
      if (index + (i == 0 ? map.box[0] : 1) > map.sizes[i]) fail("TMA leaves its tensor at", site);
      source += index * map.strides[i];
    }
    const std::size_t swizzle = (kFirstShared + target + 128 * line) >> 7 & 7;
    for (std::size_t chunk = 0; chunk < 8; ++chunk)
      std::memcpy(&box.bytes[128 * line + 16 * (chunk ^ swizzle)], source + 16 * chunk, 16);
  }
  std::ranges::fill(place.shared.subspan(target, box.bytes.size()), std::byte{0xFF});
  settings.statistics.boxed_bytes += std::ssize(box.bytes);
  Arrivals& own = arrivals_at(arrivals, site);
  own.missing -= std::ssize(box.bytes);
  own.boxes.push_back(std::move(box));
}

void wait_for_arrivals(int offset, unsigned parity, Site site) {
  Arrivals& own = arrivals_at(offset, site);
  if (is_broken("wait", site) || parity != own.parity) return;
  if (own.arrived < own.count || own.missing != 0) fail("a wait would run out of time at", site);
  for (const Box& box : own.boxes) land_published(box.target, box.bytes);
  own = {.count = own.count, .parity = parity ^ 1};
}

void forget_arrivals() { all.clear(); }

bool has_boxes_in_flight() {
  return std::ranges::any_of(all, [](const auto& each) { return !each.second.boxes.empty(); });
}

}  // namespace emulation
