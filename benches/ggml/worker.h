// What the ggml workers share: the backend, its memory, timing, and the protocol of ../sides.py.
#pragma once

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpp.h"
#include "ggml.h"
#include "host.h"

#include <dlfcn.h>
#include <strings.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <iostream>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

constexpr double COLD_BYTES = 300e6; // six times an H100's L2
constexpr int MAX_CALLS = 512;

inline ggml_backend_ptr load_backend(const char *path) {
    if (!ON_CPU) dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL);
    // ggml's own loader binds eagerly, and this build leaves the other operations undefined.
    void *library = dlopen(path, RTLD_LAZY);
    const char *entry = ON_CPU ? "ggml_backend_cpu_reg" : "ggml_backend_init";
    void *init = library ? dlsym(library, entry) : nullptr;
    if (!init) throw std::runtime_error(dlerror());
    ggml_backend_reg_t reg = reinterpret_cast<ggml_backend_reg_t (*)()>(init)();
    if (ggml_backend_reg_dev_count(reg) == 0) throw std::runtime_error("ggml found no GPU");
    ggml_backend_ptr backend(ggml_backend_dev_init(ggml_backend_reg_dev_get(reg, 0), nullptr));
    if (void *set = ggml_backend_reg_get_proc_address(reg, "ggml_backend_set_n_threads"))
        reinterpret_cast<ggml_backend_set_n_threads_t>(set)(backend.get(), cpu_threads());
    return backend;
}

inline ggml_type parse_type(const std::string &name) {
    for (int id = 0; id < GGML_TYPE_COUNT; id++) {
        const ggml_type_traits *traits = ggml_get_type_traits(ggml_type(id));
        if (traits->to_float && strcasecmp(traits->type_name, name.c_str()) == 0)
            return ggml_type(id);
    }
    throw std::runtime_error("unknown type " + name);
}

inline int copies_to_stay_cold(double bytes) {
    return std::clamp<double>(std::ceil(COLD_BYTES / bytes), 2, MAX_CALLS);
}

template <class T> void tile(ggml_tensor *tensor, const std::vector<T> &pattern) {
    const size_t size = ggml_nbytes(tensor), step = pattern.size() * sizeof(T);
    for (size_t at = 0; at < size; at += step)
        ggml_backend_tensor_set(tensor, pattern.data(), at, std::min(step, size - at));
}

// Tensor descriptions and their device memory.
struct Arena {
    ggml_context_ptr context;
    ggml_backend_buffer_ptr buffer;

    explicit Arena(size_t nodes)
        : context(ggml_init({(2 * nodes + 1) * ggml_tensor_overhead() +
                                 ggml_graph_overhead_custom(3 * nodes, false),
                             nullptr, true})) {}

    void allocate(ggml_backend_buffer_type_t type) {
        buffer.reset(ggml_backend_alloc_ctx_tensors_from_buft(context.get(), type));
        if (!buffer) throw std::runtime_error("out of memory");
    }

    void allocate(ggml_backend_t backend) {
        allocate(ggml_backend_get_default_buffer_type(backend));
    }
};

// A graph makes `calls` calls, which go round `copies` copies of what should be cold.
struct Rounds {
    int copies, calls;
};

inline Rounds plan_rounds(double bytes, double guess_us, double cell_us) {
    // Where a round over the copies is slow, arithmetic binds and part of a round will do.
    const double affordable = cell_us / 4 / guess_us;
    const int copies = std::clamp<double>(affordable, 1, copies_to_stay_cold(bytes));
    // Whole rounds, for a millisecond or more, hide the graph's launch.
    const double wanted = std::min<double>(MAX_CALLS, std::min(3000., cell_us / 8) / guess_us);
    return {copies, std::max(1, int(wanted) / copies) * copies};
}

// Mean microseconds of `count` replays queued back to back.
inline double replay(ggml_backend_t backend, ggml_cgraph *graph, int count) {
    const int64_t start = ggml_time_us();
    for (int i = 0; i < count; i++)
        if (ggml_backend_graph_compute_async(backend, graph) != GGML_STATUS_SUCCESS)
            throw std::runtime_error("the graph failed");
    ggml_backend_synchronize(backend);
    return double(ggml_time_us() - start) / count;
}

// Median microseconds of a graph on `m` tokens, over about `cell_us`.
inline double time_graph(ggml_backend_t backend, ggml_cgraph *graph, double cell_us, int64_t m) {
    replay(backend, graph, 2); // ggml captures its CUDA graph on the second call
    const int replays = std::max(1., std::round(cell_us / 3 / replay(backend, graph, 1)));
    // Earlier work must not leave the card at its power limit.
    if (m >= 64 && !ON_CPU)
        std::this_thread::sleep_for(std::chrono::microseconds(int64_t(2.5 * cell_us)));
    double us[3];
    for (double &sample : us) sample = replay(backend, graph, replays);
    std::sort(us, us + 3);
    return us[1];
}

inline void reply(int64_t m, double microseconds, double error) {
    std::printf("{\"m\": %ld, \"microseconds\": %.3f, \"error\": %.3g}\n", m, microseconds,
                std::isfinite(error) ? error : 1e30);
    std::fflush(stdout);
}

// Answers each line of the standard input.
inline int work(int argc, char **argv, void serve(ggml_backend_t, const std::string &)) try {
    if (argc != 2) throw std::runtime_error("give the path of a backend");
    ggml_time_init();
    ggml_log_set(
        [](ggml_log_level level, const char *text, void *) {
            if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
        },
        nullptr);
    const ggml_backend_ptr backend = load_backend(argv[1]);
    std::cout << "ready" << std::endl;
    for (std::string line; std::getline(std::cin, line);) {
        try {
            serve(backend.get(), line);
        } catch (const std::runtime_error &error) {
            std::cout << "{\"failure\": \"" << error.what() << "\"}\n";
        }
        std::cout << "ready" << std::endl;
    }
    return 0;
} catch (const std::exception &error) {
    std::cerr << error.what() << "\n";
    return 1;
}
