// ggml_matmul BACKEND.so: times ggml's MUL_MAT and MUL_MAT_ID on f32 activations, their
// quantization included. Speaks the worker protocol of ../sides.py.
#include "inputs.h"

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
#include <set>
#include <sstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr double COLD_BYTES = 300e6; // six times an H100's L2
constexpr int MAX_CALLS = 512;
// Rows repeat, so that the reference is quick, with a period that no tile size divides.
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
    for (int id = 0; id < GGML_TYPE_COUNT; id++) {
        const ggml_type_traits *traits = ggml_get_type_traits(ggml_type(id));
        const bool is_weight = traits->is_quantized && traits->to_float;
        if (is_weight && strcasecmp(traits->type_name, name.c_str()) == 0) return ggml_type(id);
    }
    throw std::runtime_error("unknown type " + name);
}

int copies_to_stay_cold(double bytes) {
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

    void allocate(ggml_backend_t backend) {
        buffer.reset(ggml_backend_alloc_ctx_tensors(context.get(), backend));
        if (!buffer) throw std::runtime_error("out of GPU memory");
    }
};

// A stack of `experts` matrices, of which each token uses `used`. A plain matrix is one of one.
struct Shape {
    int64_t n, k;
    int experts, used;
};

class Product {
  public:
    Product(ggml_backend_t backend, ggml_type type, Shape shape)
        : backend(backend), n(shape.n), k(shape.k), experts(shape.experts), used(shape.used),
          matrix_bytes(ggml_row_size(type, k) * n), arena(MAX_CALLS), dequantized(PERIOD * k),
          tokens(activations(PERIOD * k)) {
        const std::vector<char> rows = random_blocks(type, PERIOD * k);
        ggml_get_type_traits(type)->to_float(rows.data(), dequantized.data(), PERIOD * k);
        weights.resize(copies_to_stay_cold(matrix_bytes * used));
        for (ggml_tensor *&weight : weights)
            weight = ggml_new_tensor_3d(arena.context.get(), type, k, n, experts);
        arena.allocate(backend);
        ggml_backend_buffer_set_usage(arena.buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        tile(weights[0], rows);
        for (size_t i = 1; i < weights.size(); i++)
            ggml_backend_tensor_copy(weights[0], weights[i]);
    }

    void report(int64_t m, double cell_us) {
        std::vector<int32_t> ids = random_ids(m, experts, used);
        const double bytes = matrix_bytes * std::set(ids.begin(), ids.end()).size();
        const double guess_us = 3 + std::max(bytes / 3e6, 2. * m * used * n * k / 2e8);
        // Where a round over the copies is slow, arithmetic binds and part of a round will do.
        const double affordable = cell_us / 4 / guess_us;
        const int copies = std::clamp<double>(affordable, 1, copies_to_stay_cold(bytes));
        // Whole rounds, for a millisecond or more, hide the graph's launch.
        const double wanted = std::min<double>(MAX_CALLS, std::min(3000., cell_us / 8) / guess_us);
        const int calls = std::max(1, int(wanted) / copies) * copies;

        Arena scratch(calls);
        ggml_cgraph *graph = ggml_new_graph_custom(scratch.context.get(), 3 * calls, false);
        ggml_tensor *x = add_round(scratch.context.get(), graph, m, copies);
        for (int i = copies; i < calls; i++)
            ggml_graph_add_node(graph, ggml_graph_node(graph, i % copies));
        scratch.allocate(backend);
        tile(x, tokens);
        for (int i = 0; i < copies && experts > 1; i++) {
            ids = random_ids(m, experts, used);
            tile(ggml_graph_node(graph, i)->src[2], ids);
        }

        replay(graph, 2); // ggml captures its CUDA graph on the second call
        const int replays = std::max(1., std::round(cell_us / 3 / replay(graph, 1)));
        // Earlier work must not leave the card at its power limit.
        if (m >= 64) std::this_thread::sleep_for(std::chrono::microseconds(int64_t(2.5 * cell_us)));
        double us[3];
        for (double &sample : us) sample = replay(graph, replays) / calls;
        std::sort(us, us + 3);

        const double error = check(ggml_graph_node(graph, -1), ids);
        std::printf("{\"m\": %ld, \"microseconds\": %.3f, \"error\": %.3g}\n", m, us[1],
                    std::isfinite(error) ? error : 1e30);
        std::fflush(stdout);
    }

  private:
    // Adds a product with each of the first `copies` weights, and returns their activations.
    ggml_tensor *add_round(ggml_context *context, ggml_cgraph *graph, int64_t m, int copies) const {
        ggml_tensor *x = experts > 1 ? ggml_new_tensor_3d(context, GGML_TYPE_F32, k, 1, m)
                                     : ggml_new_tensor_2d(context, GGML_TYPE_F32, k, m);
        const auto ids = [&] { return ggml_new_tensor_2d(context, GGML_TYPE_I32, used, m); };
        for (int i = 0; i < copies; i++) {
            ggml_tensor *y = experts > 1 ? ggml_mul_mat_id(context, weights[i], x, ids())
                                         : ggml_mul_mat(context, weights[i], x);
            if (!ggml_backend_supports_op(backend, y))
                throw std::runtime_error("the backend lacks this type");
            // ggml would reuse the CUDA graph of an earlier type whose sizes and addresses match.
            ggml_set_name(y, ggml_type_name(weights[i]->type));
            ggml_build_forward_expand(graph, y);
        }
        return x;
    }

    // Mean microseconds of `count` replays queued back to back.
    double replay(ggml_cgraph *graph, int count) {
        const int64_t start = ggml_time_us();
        for (int i = 0; i < count; i++)
            if (ggml_backend_graph_compute_async(backend, graph) != GGML_STATUS_SUCCESS)
                throw std::runtime_error("the graph failed");
        ggml_backend_synchronize(backend);
        return double(ggml_time_us() - start) / count;
    }

    // Relative error of the first and last rows of `y`, which has a row for each of `ids`.
    double check(const ggml_tensor *y, const std::vector<int32_t> &ids) const {
        double difference = 0, norm = 0;
        std::vector<float> got(n);
        for (size_t choice : {size_t(0), ids.size() - 1}) {
            const float *token = &tokens[choice / used % PERIOD * k];
            double want[PERIOD] = {};
            for (int64_t row = 0; row < PERIOD; row++)
                for (int64_t i = 0; i < k; i++)
                    want[row] += double(dequantized[row * k + i]) * token[i];
            ggml_backend_tensor_get(y, got.data(), choice * y->nb[1], n * sizeof(float));
            for (int64_t row = 0; row < n; row++) {
                const double expected = want[(ids[choice] * n + row) % PERIOD];
                difference += std::pow(got[row] - expected, 2);
                norm += std::pow(expected, 2);
            }
        }
        return std::sqrt(difference / norm);
    }

    ggml_backend_t backend;
    int64_t n, k;
    int experts, used;
    size_t matrix_bytes;
    Arena arena;
    std::vector<float> dequantized, tokens;
    std::vector<ggml_tensor *> weights;
};

void serve(ggml_backend_t backend, const std::string &line) {
    std::istringstream request(line);
    std::string name;
    double milliseconds;
    Shape shape;
    if (!(request >> name >> milliseconds >> shape.n >> shape.k >> shape.experts >> shape.used))
        throw std::runtime_error("expected TYPE MILLISECONDS N K EXPERTS USED M...");
    const ggml_type type = parse_type(name);
    if (shape.k % ggml_blck_size(type))
        throw std::runtime_error("K is not a multiple of the block");
    Product product(backend, type, shape);
    for (int64_t m; request >> m;) product.report(m, milliseconds * 1e3);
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
