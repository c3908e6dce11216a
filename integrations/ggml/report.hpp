// What the plug-in tells its user.
#pragma once

#include <ggml.h>

#include <cstdint>
#include <string>

namespace latenta_ggml {

/// Writes a line to stderr. ggml's log would not do, as llama.cpp's tools hide most of it.
void say(const std::string& line);

/// What became of a node. Those that were expanded or sparse also ran.
enum class Event : std::uint8_t { kRan, kDeclined, kExpanded, kSparse };

void count(ggml_op op, Event event);

/// If LATENTA_GGML_REPORT is set, prints each operator's counts when the program ends.
void report_at_exit();

}  // namespace latenta_ggml
