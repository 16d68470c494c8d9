// Whether a worker is built for ../cpu.py, and its threads there.
#pragma once

#include <cstdlib>
#include <thread>

#ifdef CPU_PEER
constexpr bool ON_CPU = true;
#else
constexpr bool ON_CPU = false;
#endif

// As many as Kukri has.
inline int cpu_threads() {
    const char *count = std::getenv("KUKRI_THREADS");
    return count ? std::atoi(count) : std::thread::hardware_concurrency();
}
