// Schedules the threads of a block, and keeps their asynchronous copies.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "bulk_copies.hpp"
#include "emulator.hpp"
#include "fiber.hpp"
#include "warpgroups.hpp"

namespace emulation {

Place place{};

namespace {

enum class State : std::uint8_t { kReady, kAtWarpInstruction, kAtBarrier, kDone };

struct Copy {
  int offset;
  int group;
  int size;
  Chunk bytes;
};

struct Thread {
  Fiber fiber;
  State state = State::kDone;
  Site site{};
  const char* (*instruction)(const Operands&) = nullptr;
  void* operands = nullptr;
  std::vector<Copy> copies;
  int groups = 0;  ///< Committed
};

std::deque<Thread> threads;  // NOLINT(bugprone-throwing-static-initialization)
Thread* current = nullptr;
const std::function<void()>* body = nullptr;
std::string problem_found;

std::string describe(std::string_view text, Site site) {
  const std::string_view path = site.file;
  return std::string(text) + " " + std::string(path.substr(path.rfind('/') + 1)) + ":" +
         std::to_string(site.line);
}

void stop_at(State state, Site site) {
  current->state = state;
  current->site = site;
  current->fiber.pause();
}

void enter() {
  (*body)();
  if (!current->copies.empty())
    fail("a thread ended with copies in flight, found at", Site::here());
  if (has_products_in_flight()) fail("a thread ended with wgmma in flight, found at", Site::here());
  stop_at(State::kDone, {"", 0});
}

std::vector<unsigned> in_order(unsigned count) {
  static std::minstd_rand shuffler;  // NOLINT(bugprone-random-generator-seed): runs must repeat
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (settings.order == Order::kReverse) std::ranges::reverse(order);
  if (settings.order == Order::kShuffled) std::ranges::shuffle(order, shuffler);
  return order;
}

/// Whether all of these threads stopped at the same instruction.
bool together(unsigned first, unsigned count) {
  const Thread& lead = threads[first];
  for (unsigned i = first; i < first + count; ++i) {
    const Thread& other = threads[i];
    if (other.state != lead.state || other.site.line != lead.site.line) {
      problem_found =
          describe("threads parted ways at", (lead.state == State::kDone ? other : lead).site);
      return false;
    }
  }
  return true;
}

/// Up to the next barrier, or the end. False after a problem.
bool run_warp(unsigned first) {
  const std::vector<unsigned> lanes = in_order(kLanes);
  for (;;) {
    Operands operands{};
    for (const unsigned lane : lanes) {
      current = &threads[first + lane];
      place.thread.x = first + lane;
      current->fiber.resume();
      if (!problem_found.empty()) return false;
      operands[lane] = current->operands;
    }
    if (!together(first, kLanes)) return false;
    if (current->state != State::kAtWarpInstruction) return true;
    if (const char* problem = current->instruction(operands)) {
      problem_found = describe(problem, current->site);
      return false;
    }
  }
}

bool run_block() {
  const unsigned count = place.threads.x;
  std::ranges::fill(place.shared, std::byte{0xFF});
  start_warpgroups();
  forget_arrivals();
  for (unsigned i = 0; i < count; ++i) {
    threads[i].fiber.restart(enter);
    threads[i].copies.clear();
    threads[i].groups = 0;
  }
  // A block that has lost a barrier may never end.
  for (int barriers = 0; settings.broken.empty() || barriers < 10'000; ++barriers) {
    for (const unsigned warp : in_order(count / kLanes)) {
      if (!run_warp(warp * kLanes)) return false;
    }
    if (!together(0, count)) return false;
    if (threads[0].state == State::kDone) {
      if (has_boxes_in_flight()) problem_found = "a block ended with TMA in flight";
      return problem_found.empty();
    }
    pass_barrier();
  }
  problem_found = "a block does not end";
  return false;
}

}  // namespace

bool trace(std::string_view kind, Site site) {
  return *settings.traced.insert(describe(kind, site)).first == settings.broken;
}

std::string run_grid(unsigned blocks, unsigned count, std::size_t shared_bytes,
                     const std::function<void()>& kernel) {
  if (count % kLanes != 0) return "the emulation takes only whole warps";
  while (threads.size() < count) threads.emplace_back();
  // Exactly as large as asked for, so that ASan guards its end.
  void* memory = nullptr;
  if (posix_memalign(&memory, 128, shared_bytes) != 0) return "no room for shared memory";
  const std::unique_ptr<void, void (*)(void*)> owner(memory, std::free);
  place = {{0}, {0}, {count}, {blocks}, {static_cast<std::byte*>(memory), shared_bytes}};
  body = &kernel;
  problem_found.clear();
  for (const unsigned block : in_order(blocks)) {
    place.block.x = block;
    if (run_block()) continue;
    for (Thread& thread : threads) thread.fiber.abandon();
    break;
  }
  return problem_found;
}

void fail(const char* problem, Site site) {
  problem_found = describe(problem, site);
  stop_at(State::kDone, site);
  std::abort();  // The fiber is never resumed.
}

void barrier(Site site) {
  // Without its barrier a warp's lanes still meet, as they usually would on a GPU.
  if (is_broken("barrier", site))
    return warp_wide([](const Operands&) -> const char* { return nullptr; }, nullptr, site);
  stop_at(State::kAtBarrier, site);
}

void warp_wide(const char* (*instruction)(const Operands&), void* operands, Site site) {
  current->instruction = instruction;
  current->operands = operands;
  stop_at(State::kAtWarpInstruction, site);
}

bool is_shared_chunk(int offset, int size) {
  return offset >= 0 && offset % size == 0 && offset + size <= std::ssize(place.shared);
}

void start_copy(int offset, const Chunk& bytes, int size, Site site) {
  if (!is_shared_chunk(offset, size)) fail("cp.async has a misaligned or outside target at", site);
  std::ranges::fill(place.shared.subspan(offset, size), std::byte{0xFF});
  current->copies.push_back({offset, current->groups, size, bytes});
}

void commit_copies() { ++current->groups; }

void wait_for_copies(int pending, Site site) {
  if (is_broken("wait", site)) return;
  std::erase_if(current->copies, [&](const Copy& copy) {
    const bool lands = copy.group < current->groups - pending;
    if (lands) note_landing();
    if (lands) std::copy_n(copy.bytes.begin(), copy.size, &place.shared[copy.offset]);
    return lands;
  });
}

}  // namespace emulation
