// Seeded random weights, activations and expert ids, made in milliseconds at any shape.
#pragma once

#include "ggml.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

inline std::mt19937 engine(1);

inline std::vector<float> gaussian(int64_t count, float deviation) {
    std::normal_distribution<float> normal(0, deviation);
    std::vector<float> values(count);
    for (float &value : values) value = normal(engine);
    return values;
}

// Their quantizers take seconds to start, but any bits are valid once the scale is sane.
inline bool has_grid(ggml_type type) {
    constexpr ggml_type TYPES[] = {GGML_TYPE_IQ1_S,  GGML_TYPE_IQ1_M, GGML_TYPE_IQ2_XXS,
                                   GGML_TYPE_IQ2_XS, GGML_TYPE_IQ2_S, GGML_TYPE_IQ3_XXS,
                                   GGML_TYPE_IQ3_S};
    return std::count(std::begin(TYPES), std::end(TYPES), type);
}

// Draws bits until the block's weights have the size of a trained model's.
inline void draw_block(ggml_type type, char *block) {
    std::vector<float> weights(ggml_blck_size(type));
    double rms;
    do {
        std::generate_n(block, ggml_type_size(type), std::ref(engine));
        ggml_get_type_traits(type)->to_float(block, weights.data(), weights.size());
        const double squares =
            std::inner_product(weights.begin(), weights.end(), weights.begin(), 0.);
        rms = std::sqrt(squares / weights.size());
    } while (!(0.01 < rms && rms < 0.04));
}

// The blocks of `count` weights, each picked from a small pool.
inline std::vector<char> random_blocks(ggml_type type, int64_t count) {
    constexpr int64_t POOL_WEIGHTS = 1 << 15;
    const size_t size = ggml_type_size(type);
    std::vector<char> pool(ggml_row_size(type, POOL_WEIGHTS)), blocks(ggml_row_size(type, count));
    if (has_grid(type)) {
        for (size_t at = 0; at < pool.size(); at += size) draw_block(type, &pool[at]);
    } else {
        const std::vector<float> values = gaussian(POOL_WEIGHTS, 0.02f);
        ggml_quantize_chunk(type, values.data(), pool.data(), 0, 1, POOL_WEIGHTS, nullptr);
    }
    for (size_t at = 0; at < blocks.size(); at += size)
        std::copy_n(&pool[engine() % (pool.size() / size) * size], size, &blocks[at]);
    return blocks;
}

// `count` activations, which every caller shares.
inline std::vector<float> activations(size_t count) {
    static std::vector<float> values;
    if (values.size() < count) values = gaussian(count, 1);
    return {values.begin(), values.begin() + count};
}

// For each token, `used` distinct experts, all equally likely.
inline std::vector<int32_t> random_ids(int64_t tokens, int experts, int used) {
    std::vector<int32_t> all(experts), ids;
    std::iota(all.begin(), all.end(), 0);
    for (int64_t token = 0; token < tokens; token++)
        for (int i = 0; i < used; i++) {
            std::swap(all[i], all[i + engine() % (experts - i)]);
            ids.push_back(all[i]);
        }
    return ids;
}
