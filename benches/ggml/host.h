// Which llama.cpp a worker is built for, and its threads on the CPU.
#pragma once

#include <cstdlib>
#include <thread>

#ifdef CPU_PEER
constexpr bool ON_CPU = true;
#else
constexpr bool ON_CPU = false;
#endif

// Whether ggml is linked to its backends.
#if defined(CPU_PEER) || defined(VULKAN_PEER)
constexpr bool HAS_BACKENDS = true;
#else
constexpr bool HAS_BACKENDS = false;
#endif

// As many as Kukri has.
inline int cpu_threads() {
    const char *count = std::getenv("KUKRI_THREADS");
    return count ? std::atoi(count) : std::thread::hardware_concurrency();
}
