// These implement team.hpp without an executor. A build without OpenMP uses `no_openmp.cpp`.
#pragma once

#include "cpu/threads/team.hpp"

namespace latenta::cpu {

void run_on_openmp(int threads, ThreadBody body, ThreadBody then);

void hold_openmp(int threads, std::span<const Upcoming> weights, ThreadBody stages);

}  // namespace latenta::cpu
