#include "report.hpp"

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace latenta_ggml {
namespace {

constexpr std::array kEventNames{"ran", "declined", "expanded", "sparse"};

std::array<std::array<std::atomic<std::int64_t>, kEventNames.size()>, GGML_OP_COUNT> counts;

void print_counts() {
  for (const ggml_op op : {GGML_OP_FLASH_ATTN_EXT, GGML_OP_LIGHTNING_INDEXER, GGML_OP_TOP_K}) {
    std::string line = ggml_op_name(op);
    for (std::size_t i = 0; i < kEventNames.size(); ++i)
      line += std::string(" ") + kEventNames[i] + "=" + std::to_string(counts[op][i]);
    say(line);
  }
}

}  // namespace

void say(const std::string& line) { std::fprintf(stderr, "latenta: %s\n", line.c_str()); }

void count(ggml_op op, Event event) {
  counts[op][static_cast<std::size_t>(event)].fetch_add(1, std::memory_order_relaxed);
}

void report_at_exit() {
  const char* wanted = std::getenv("LATENTA_GGML_REPORT");
  if (wanted != nullptr && std::string_view(wanted) != "0") std::atexit(print_counts);
}

}  // namespace latenta_ggml
