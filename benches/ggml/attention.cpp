// ggml_attention BACKEND.so: times FLASH_ATTN_EXT as llama.cpp calls it, with f32 queries and a
// dense causal mask. Speaks the worker protocol of ../sides.py.
#include "inputs.h"
#include "worker.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

// Rows repeat, so that they are quick to make, with a period that no tile size divides.
constexpr int64_t PERIOD = 4099;
// llama.cpp grows its cache in these steps, and the fast kernels count on it.
constexpr int64_t KEY_STEP = 256;

struct Shape {
    int64_t heads, kv_heads, size, queries, keys;
};

// Gaussian rows of one type, and their exact values.
struct Pool {
    int64_t size;
    std::vector<char> bytes;
    std::vector<float> values;

    Pool(ggml_type type, int64_t size)
        : size(size), bytes(PERIOD * ggml_row_size(type, size)), values(gaussian(PERIOD * size, 1)) {
        ggml_quantize_chunk(type, values.data(), bytes.data(), 0, PERIOD, size, nullptr);
        if (type != GGML_TYPE_F32)
            ggml_get_type_traits(type)->to_float(bytes.data(), values.data(), values.size());
    }

    const float *row(int64_t index) const { return &values[index % PERIOD * size]; }
};

// Each query's row is a stretch of one long row.
void fill_causal_mask(ggml_tensor *mask, const Shape &shape) {
    std::vector<ggml_fp16_t> row(shape.queries + mask->ne[0], ggml_fp32_to_fp16(-INFINITY));
    std::fill_n(row.begin(), shape.keys, ggml_fp32_to_fp16(0));
    for (int64_t query = 0; query < shape.queries; query++)
        ggml_backend_tensor_set(mask, &row[shape.queries - 1 - query], query * mask->nb[1],
                                mask->nb[1]);
}

// Relative error of the first and last heads of the first and last queries.
double check(const ggml_tensor *y, const Shape &shape, const Pool &q, const Pool &k, const Pool &v) {
    const auto [heads, kv_heads, size, queries, keys] = shape;
    double difference = 0, norm = 0;
    for (int64_t row : {int64_t(0), heads - 1, (queries - 1) * heads, queries * heads - 1}) {
        std::vector<double> want(size);
        double total = 0;
        for (int64_t key = 0; key <= keys - queries + row / heads; key++) {
            const int64_t slot = key * kv_heads + row % heads / (heads / kv_heads);
            const double score = std::inner_product(q.row(row), q.row(row) + size, k.row(slot), 0.);
            const double weight = std::exp(score / std::sqrt(size));
            for (int64_t i = 0; i < size; i++) want[i] += weight * v.row(slot)[i];
            total += weight;
        }
        std::vector<float> got(size);
        ggml_backend_tensor_get(y, got.data(), row * y->nb[1], y->nb[1]);
        for (int64_t i = 0; i < size; i++) {
            difference += std::pow(got[i] - want[i] / total, 2);
            norm += std::pow(want[i] / total, 2);
        }
    }
    return std::sqrt(difference / norm);
}

void report(ggml_backend_t backend, ggml_type type, const Shape &shape, double cell_us) {
    const auto [heads, kv_heads, size, queries, keys] = shape;
    const int64_t slots = GGML_PAD(keys, KEY_STEP);
    const double bytes = 2. * ggml_row_size(type, size) * kv_heads * slots;
    const double operations = 4. * heads * size * queries * (keys - queries / 2);
    const auto [copies, calls] =
        plan_rounds(bytes, 3 + std::max(bytes / 3e6, operations / 2e8), cell_us);

    // A copy takes five tensors, and all share three more.
    const int nodes = calls + 3 * copies + 3;
    Arena arena(nodes);
    ggml_context *context = arena.context.get();
    ggml_cgraph *graph = ggml_new_graph_custom(context, 3 * nodes, false);
    // A token's heads lie side by side.
    const auto by_head = [&](ggml_type type, int64_t heads, int64_t rows) {
        return ggml_permute(context, ggml_new_tensor_3d(context, type, shape.size, heads, rows), 0,
                            2, 1, 3);
    };
    ggml_tensor *q = by_head(GGML_TYPE_F32, heads, queries);
    ggml_tensor *mask = ggml_new_tensor_2d(context, GGML_TYPE_F16, slots, queries);
    std::vector<ggml_tensor *> ys(copies);
    for (ggml_tensor *&y : ys) {
        ggml_tensor *k = by_head(type, kv_heads, slots), *v = by_head(type, kv_heads, slots);
        y = ggml_flash_attn_ext(context, q, k, v, mask, 1 / std::sqrt(size), 0, 0);
        ggml_prec_set_acc(y, GGML_PREC_F32);
        if (!ggml_backend_supports_op(backend, y))
            throw std::runtime_error("the backend lacks this type or head size");
        ggml_build_forward_expand(graph, y);
    }
    for (int i = copies; i < calls; i++) ggml_graph_add_node(graph, ys[i % copies]);
    arena.allocate(backend);

    const Pool pools[] = {{GGML_TYPE_F32, size}, {type, size}, {type, size}};
    tile(q->view_src, pools[0].bytes);
    fill_causal_mask(mask, shape);
    for (int cache : {1, 2}) {
        ggml_tensor *first = ys[0]->src[cache]->view_src;
        tile(first, pools[cache].bytes);
        for (int i = 1; i < copies; i++) ggml_backend_tensor_copy(first, ys[i]->src[cache]->view_src);
    }
    const double us = time_graph(backend, graph, cell_us, queries) / calls;
    reply(queries, us, check(ys.back(), shape, pools[0], pools[1], pools[2]));
}

void serve(ggml_backend_t backend, const std::string &line) {
    std::istringstream request(line);
    std::string dtype, cache;
    double milliseconds;
    Shape shape;
    if (!(request >> dtype >> cache >> milliseconds >> shape.heads >> shape.kv_heads >>
          shape.size >> shape.queries >> shape.keys))
        throw std::runtime_error("expected DTYPE CACHE MILLISECONDS HEADS KV_HEADS SIZE QUERIES KEYS");
    if (dtype != "f32") throw std::runtime_error("ggml's queries are f32");
    report(backend, parse_type(cache), shape, milliseconds * 1e3);
}

} // namespace

int main(int argc, char **argv) { return work(argc, argv, serve); }
