// ggml_matmul BACKEND.so: times ggml's MUL_MAT and MUL_MAT_ID on f32 activations, their
// quantization included. Speaks the worker protocol of ../sides.py.
#include "inputs.h"
#include "worker.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

// Rows repeat, so that the reference is quick, with a period that no tile size divides.
constexpr int64_t PERIOD = 61;
// Guesses, which decide only how many calls are timed.
constexpr double BYTES_PER_US = ON_CPU ? 3e5 : 3e6, OPERATIONS_PER_US = ON_CPU ? 2e6 : 2e8;

// A stack of `experts` matrices, of which each token uses `used`. A plain matrix is one of one.
struct Shape {
    int64_t n, k;
    int experts, used;
};

// As llama.cpp chooses: a CPU has buffers that repack the types that they know.
ggml_backend_buffer_type_t buffer_for(ggml_backend_t backend, ggml_type type, Shape shape) {
    const ggml_backend_dev_t device = ggml_backend_get_device(backend);
    const auto extras = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
        ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device),
                                          "ggml_backend_dev_get_extra_bufts"));
    for (auto *extra = extras ? extras(device) : nullptr; extra && *extra; extra++) {
        Arena probe(2);
        ggml_context *context = probe.context.get();
        ggml_tensor *weight = ggml_new_tensor_2d(context, type, shape.k, shape.n);
        ggml_tensor *x = ggml_new_tensor_2d(context, GGML_TYPE_F32, shape.k, 512);
        probe.buffer.reset(weight->buffer = ggml_backend_buft_alloc_buffer(*extra, 0));
        if (ggml_backend_supports_op(backend, ggml_mul_mat(context, weight, x))) return *extra;
    }
    return ggml_backend_get_default_buffer_type(backend);
}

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
        arena.allocate(buffer_for(backend, type, shape));
        ggml_backend_buffer_set_usage(arena.buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        if (ON_CPU) {
            // A buffer that repacks takes a tensor whole, and cannot be read back.
            std::vector<char> whole;
            while (whole.size() < ggml_nbytes(weights[0]))
                whole.insert(whole.end(), rows.begin(), rows.end());
            for (ggml_tensor *weight : weights) tile(weight, whole);
            return;
        }
        tile(weights[0], rows);
        for (size_t i = 1; i < weights.size(); i++)
            ggml_backend_tensor_copy(weights[0], weights[i]);
    }

    void report(int64_t m, double cell_us) {
        std::vector<int32_t> ids = random_ids(m, experts, used);
        const double bytes = matrix_bytes * std::set(ids.begin(), ids.end()).size();
        const double guess_us = 3 + std::max(bytes / BYTES_PER_US,
                                             2. * m * used * n * k / OPERATIONS_PER_US);
        const auto [copies, calls] = plan_rounds(bytes, guess_us, cell_us);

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

        const double us = time_graph(backend, graph, cell_us, m) / calls;
        reply(m, us, check(ggml_graph_node(graph, -1), ids));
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

int main(int argc, char **argv) { return work(argc, argv, serve); }
