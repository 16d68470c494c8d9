// ggml_matmul BACKEND.so: times ggml's MUL_MAT on f32 activations, their quantization included.
// Speaks the worker protocol of ../compare.py.
#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpp.h"
#include "ggml.h"

#include <dlfcn.h>
#include <strings.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <iostream>
#include <random>
#include <sstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr double COLD_BYTES = 300e6; // six times an H100's L2
constexpr double CELL_US = 40e3;
// Quantizing whole matrices is slow, so rows repeat, with a period that no tile size divides.
constexpr int64_t PERIOD = 61;

ggml_backend_ptr load_backend(const char *path) {
    dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL);
    // ggml's own loader binds eagerly, and this build leaves the other operations undefined.
    void *library = dlopen(path, RTLD_LAZY);
    void *init = library ? dlsym(library, "ggml_backend_init") : nullptr;
    if (!init) throw std::runtime_error(dlerror());
    ggml_backend_reg_t reg = reinterpret_cast<ggml_backend_reg_t (*)()>(init)();
    if (ggml_backend_reg_dev_count(reg) == 0) throw std::runtime_error("ggml found no GPU");
    return ggml_backend_ptr(ggml_backend_dev_init(ggml_backend_reg_dev_get(reg, 0), nullptr));
}

ggml_type parse_type(const std::string &name) {
    for (ggml_type type : {GGML_TYPE_Q4_0, GGML_TYPE_Q8_0, GGML_TYPE_Q4_K, GGML_TYPE_Q6_K})
        if (strcasecmp(ggml_type_name(type), name.c_str()) == 0) return type;
    throw std::runtime_error("unknown type " + name);
}

std::vector<float> gaussian(int64_t count, float deviation) {
    static std::mt19937 engine(1);
    std::normal_distribution<float> normal(0, deviation);
    std::vector<float> values(count);
    for (float &value : values) value = normal(engine);
    return values;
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
        : context(ggml_init({(nodes + 1) * ggml_tensor_overhead() +
                                 ggml_graph_overhead_custom(2 * nodes, false),
                             nullptr, true})) {}

    void allocate(ggml_backend_t backend) {
        buffer.reset(ggml_backend_alloc_ctx_tensors(context.get(), backend));
        if (!buffer) throw std::runtime_error("out of GPU memory");
    }
};

class Product {
  public:
    Product(ggml_backend_t backend, ggml_type type, int64_t n, int64_t k)
        : backend(backend), n(n), k(k), bytes(ggml_row_size(type, k) * n),
          copies(std::max(2., std::ceil(COLD_BYTES / bytes))), arena(copies),
          dequantized(gaussian(PERIOD * k, 0.02f)), tokens(gaussian(PERIOD * k, 1)) {
        std::vector<char> rows(PERIOD * ggml_row_size(type, k));
        ggml_quantize_chunk(type, dequantized.data(), rows.data(), 0, PERIOD, k, nullptr);
        ggml_get_type_traits(type)->to_float(rows.data(), dequantized.data(), PERIOD * k);
        for (int i = 0; i < copies; i++)
            weights.push_back(ggml_new_tensor_2d(arena.context.get(), type, k, n));
        arena.allocate(backend);
        ggml_backend_buffer_set_usage(arena.buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        for (ggml_tensor *weight : weights) tile(weight, rows);
    }

    void report(int64_t m) {
        // Whole rounds over the copies, for a few milliseconds, hide the graph's launch.
        const double guess_us = 3 + std::max(bytes / 3e6, 2. * m * n * k / 2e8);
        const int rounds = std::max(1., std::min(512., 3000 / guess_us) / copies);
        const int calls = rounds * copies;

        Arena scratch(calls);
        ggml_context *context = scratch.context.get();
        ggml_cgraph *graph = ggml_new_graph_custom(context, 2 * calls, false);
        ggml_tensor *x = ggml_new_tensor_2d(context, GGML_TYPE_F32, k, m);
        for (ggml_tensor *weight : weights)
            ggml_build_forward_expand(graph, ggml_mul_mat(context, weight, x));
        for (int i = copies; i < calls; i++)
            ggml_graph_add_node(graph, ggml_graph_node(graph, i % copies));
        scratch.allocate(backend);
        tile(x, tokens);

        replay(graph, 2); // ggml captures its CUDA graph on the second call
        const int replays = std::max(1., std::round(CELL_US / 3 / replay(graph, 1)));
        // Earlier work must not leave the card at its power limit.
        if (m >= 64) std::this_thread::sleep_for(std::chrono::milliseconds(100));
        double us[3];
        for (double &sample : us) sample = replay(graph, replays) / calls;
        std::sort(us, us + 3);

        const double error = check(ggml_graph_node(graph, -1), m);
        std::printf("{\"m\": %ld, \"microseconds\": %.3f, \"error\": %.3g}\n", m, us[1],
                    std::isfinite(error) ? error : 1e30);
        std::fflush(stdout);
    }

  private:
    // Mean microseconds of `count` replays queued back to back.
    double replay(ggml_cgraph *graph, int count) {
        const int64_t start = ggml_time_us();
        for (int i = 0; i < count; i++)
            if (ggml_backend_graph_compute_async(backend, graph) != GGML_STATUS_SUCCESS)
                throw std::runtime_error("the graph failed");
        ggml_backend_synchronize(backend);
        return double(ggml_time_us() - start) / count;
    }

    // Relative error of the first and last tokens.
    double check(const ggml_tensor *y, int64_t m) const {
        double difference = 0, norm = 0;
        std::vector<float> got(n);
        for (int64_t token : {int64_t(0), m - 1}) {
            double want[PERIOD] = {};
            for (int64_t row = 0; row < PERIOD; row++)
                for (int64_t i = 0; i < k; i++)
                    want[row] += double(dequantized[row * k + i]) * tokens[token % PERIOD * k + i];
            ggml_backend_tensor_get(y, got.data(), token * y->nb[1], n * sizeof(float));
            for (int64_t row = 0; row < n; row++) {
                difference += std::pow(got[row] - want[row % PERIOD], 2);
                norm += std::pow(want[row % PERIOD], 2);
            }
        }
        return std::sqrt(difference / norm);
    }

    ggml_backend_t backend;
    int64_t n, k;
    size_t bytes;
    int copies;
    Arena arena;
    std::vector<float> dequantized, tokens;
    std::vector<ggml_tensor *> weights;
};

void serve(ggml_backend_t backend, const std::string &line) {
    std::istringstream request(line);
    std::string name;
    int64_t n, k;
    if (!(request >> name >> n >> k)) throw std::runtime_error("expected TYPE N K M...");
    const ggml_type type = parse_type(name);
    if (k % ggml_blck_size(type)) throw std::runtime_error("K is not a multiple of the block");
    Product product(backend, type, n, k);
    for (int64_t m; request >> m;) product.report(m);
}

} // namespace

int main(int argc, char **argv) try {
    if (argc != 2) throw std::runtime_error("usage: ggml_matmul BACKEND.so");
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
} catch (const std::exception &error) {
    std::cerr << error.what() << "\n";
    return 1;
}
