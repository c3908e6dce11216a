// wgmma.m64nNk16, after the PTX manual's matrix descriptors and its tables of fragments.
#include "warpgroups.hpp"

#include <algorithm>
#include <bit>
#include <bitset>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

namespace emulation {
namespace {

constexpr int kDepth = 16;
constexpr std::uint32_t kSpoiled = 0x7FC0DEAD;

using Values = std::vector<std::uint16_t>;

/// Sums that are in flight, as [16][columns].
struct Sums {
  std::array<float*, kLanes> registers;
  std::vector<float> values;
  int group;  ///< Of the last product that adds to them
};

struct Product {
  std::array<Wgmma, kLanes> lanes;
  Values operands;
  int group;
};

struct Warp {
  bool fenced = false;
  int groups = 0;  ///< Committed
  std::vector<Product> products;
  std::map<float*, Sums> sums;  ///< By the first lane's registers
};

std::array<Warp, 32> warps;  // NOLINT(bugprone-throwing-static-initialization)
std::bitset<1024> have_published;
std::vector<std::byte> published;

int warp_number() { return static_cast<int>(place.thread.x / kLanes); }

/// Lane l holds rows l / 4 and 8 below, at columns 2 (l % 4) and the next, for each 8 columns.
int place_of(int lane, int i, int columns) {
  return (lane / 4 + i / 2 % 2 * 8) * columns + i / 4 * 8 + lane % 4 * 2 + i % 2;
}

/// Appends rows [first, first + count) of a matrix [n][kDepth]. Returns false if it is not in
/// `memory`, or has another layout than the swizzle of 128 bytes.
bool read(std::span<const std::byte> memory, std::uint64_t descriptor, bool transposed, int first,
          int count, Values& values) {
  const auto field = [&](int shift) { return static_cast<int>(descriptor >> shift & 0x3FFF) * 16; };
  if (descriptor >> 46 != 1 << 16) return false;
  for (int n = first; n < first + count; ++n) {
    for (int k = 0; k < kDepth; ++k) {
      const int plain =
          field(0) + (transposed ? n % 64 * 2 + n / 64 * field(16) + k % 8 * 128 + k / 8 * field(32)
                                 : k * 2 + n % 8 * 128 + n / 8 * field(32));
      const int offset = (plain ^ (plain >> 3 & 0x70)) - kFirstShared;
      if (offset < 0 || offset + 2 > std::ssize(memory)) return false;
      std::memcpy(&values.emplace_back(), &memory[offset], 2);
    }
  }
  return true;
}

/// Returns the warp's A as [16][kDepth], followed by B as [columns][kDepth]; or nothing.
Values operands_of(const std::array<Wgmma, kLanes>& lanes, std::span<const std::byte> memory) {
  const Wgmma& first = lanes[0];
  Values values(first.held != nullptr ? 16 * kDepth : 0);
  for (int lane = 0; first.held != nullptr && lane < kLanes; ++lane) {
    for (int i = 0; i < 8; ++i)
      values[place_of(lane, i, kDepth)] = lanes[lane].held[i / 2] >> i % 2 * 16;
  }
  const bool has_a =
      first.held != nullptr || read(memory, first.a, false, warp_number() % 4 * 16, 16, values);
  return has_a && read(memory, first.b, first.transposed, 0, first.columns, values) ? values
                                                                                    : Values{};
}

Sums& sums_of(Warp& warp, const std::array<Wgmma, kLanes>& lanes) {
  const auto [entry, is_new] = warp.sums.try_emplace(lanes[0].sums);
  Sums& sums = entry->second;
  const int columns = lanes[0].columns;
  sums.values.resize(std::size_t{16} * columns);
  for (int lane = 0; is_new && lane < kLanes; ++lane) {
    sums.registers[lane] = lanes[lane].sums;
    for (int i = 0; i < columns / 2; ++i) {
      sums.values[place_of(lane, i, columns)] =
          std::exchange(lanes[lane].sums[i], std::bit_cast<float>(kSpoiled));
    }
  }
  sums.group = warp.groups;
  return sums;
}

void multiply(const Wgmma& form, const Values& operands, std::vector<float>& sums) {
  const std::size_t columns = form.columns;
  std::vector<float> a(std::size_t{16} * kDepth);
  std::vector<float> b(kDepth * columns);
  for (std::size_t i = 0; i < a.size(); ++i) a[i] = widen(operands[i], form.bfloat16);
  for (std::size_t i = 0; i < b.size(); ++i)
    b[i % kDepth * columns + i / kDepth] = widen(operands[a.size() + i], form.bfloat16);
  if (!form.adds) std::ranges::fill(sums, 0);
  for (std::size_t i = 0; i < sums.size(); i += 8)
    multiply_on_tensor_cores(&a[i / columns * kDepth], &b[i % columns], kDepth, form.columns,
                             &sums[i]);
}

/// Returns false if a register was written meanwhile.
bool deliver(const Sums& sums) {
  const auto columns = static_cast<int>(sums.values.size() / 16);
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < columns / 2; ++i) {
      const float before =
          std::exchange(sums.registers[lane][i], sums.values[place_of(lane, i, columns)]);
      if (std::bit_cast<std::uint32_t>(before) != kSpoiled) return false;
    }
  }
  return true;
}

}  // namespace

const char* wgmma(const Operands& lanes) {
  ++settings.statistics.wgmma;
  Warp& warp = warps.at(warp_number());
  if (!warp.fenced) return "wgmma has no fence before it at";
  Product product{{}, {}, warp.groups};
  for (int lane = 0; lane < kLanes; ++lane) {
    const Wgmma& own = product.lanes[lane] = *static_cast<const Wgmma*>(lanes[lane]);
    if (own.a != product.lanes[0].a || own.b != product.lanes[0].b)
      return "lanes give wgmma different descriptors at";
  }
  product.operands = operands_of(product.lanes, place.shared);
  if (product.operands.empty()) return "wgmma has a bad descriptor at";
  if (product.operands != operands_of(product.lanes, published))
    return "wgmma reads what was not published at";
  multiply(product.lanes[0], product.operands, sums_of(warp, product.lanes).values);
  warp.products.push_back(std::move(product));
  return nullptr;
}

const char* fence(const Operands& /*lanes*/) {
  warps.at(warp_number()).fenced = true;
  return nullptr;
}

const char* commit(const Operands& /*lanes*/) {
  ++warps.at(warp_number()).groups;
  return nullptr;
}

const char* wait(const Operands& lanes) {
  Warp& warp = warps.at(warp_number());
  const int done = warp.groups - *static_cast<const int*>(lanes[0]);
  const char* problem = nullptr;
  warp.fenced = false;
  std::erase_if(warp.products, [&](const Product& product) {
    if (product.group < done && product.operands != operands_of(product.lanes, place.shared))
      problem = "an operand of wgmma changed before the wait at";
    return product.group < done;
  });
  std::erase_if(warp.sums, [&](const auto& entry) {
    if (entry.second.group < done && !deliver(entry.second))
      problem = "the sums of wgmma were written before the wait at";
    return entry.second.group < done;
  });
  return problem;
}

void publish() { have_published.set(place.thread.x); }
void note_landing() { have_published.reset(place.thread.x); }

void land_published(int offset, std::span<const std::byte> bytes) {
  published.resize(place.shared.size(), std::byte{0xFF});
  std::ranges::copy(bytes, place.shared.begin() + offset);
  std::ranges::copy(bytes, published.begin() + offset);
}

void start_warpgroups() {
  std::ranges::fill(warps, Warp{});
  have_published.reset();
  published.clear();
}

void pass_barrier() {
  if (have_published.count() == place.threads.x)
    published.assign(place.shared.begin(), place.shared.end());
  have_published.reset();
}

bool has_products_in_flight() { return !warps.at(warp_number()).products.empty(); }

}  // namespace emulation
