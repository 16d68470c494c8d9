// Times whole models in llama.cpp, for ../models.py, ../llama_cpp.py, ../vulkan.py and ../cpu.py:
//   llama_model MODEL TEST...
//
// A test is KIND,TOKENS,DEPTH,MICRO_BATCH,CUBLAS,REPETITIONS, and prints its median milliseconds.
// The kinds are prompt, decode, verify and slots, which gives a token to each of TOKENS sequences.
// The kind fresh is a prompt in a new context, which has no graph yet. A last ",q8_0" quantizes the cache.
// The one test "first,TEXT" prints the token after TEXT. GGML_BACKEND_PATH replaces ggml's CUDA.
#include "host.h"
#include "llama.h"

#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

// ggml captures a CUDA graph on its second run.
constexpr int WARM_UP_RUNS = ON_CPU ? 1 : 3;
#ifdef VULKAN_PEER
// Without CUDA a GPU lowers its clocks when it is idle.
constexpr int64_t WAKING_US = 1'000'000;
#else
constexpr int64_t WAKING_US = 0;
#endif
// A CPU takes minutes over a long prompt, so its cache is filled with copies of this many tokens.
constexpr int FILLER = 32;

static void *cuda_library;
static bool force_cublas;

// Stands in for ggml's own. To refuse is what GGML_CUDA_FORCE_CUBLAS does; experts are spared,
// since cuBLAS would take them one by one.
bool ggml_cuda_should_use_mmq(ggml_type type, int cc, int64_t tokens, int64_t experts) {
    static const auto own = reinterpret_cast<decltype(&ggml_cuda_should_use_mmq)>(
        dlsym(cuda_library, "_Z24ggml_cuda_should_use_mmq9ggml_typeill"));
    return !(force_cublas && experts == 0) && own(type, cc, tokens, experts);
}

struct Test {
    std::string kind;
    int tokens = 0, depth = 0, micro_batch = 512, cublas = 0, repetitions = 1;
    ggml_type cache = GGML_TYPE_F16;

    static Test parse(const char *text) {
        Test test;
        char kind[8];
        if (std::sscanf(text, "%7[a-z],%d,%d,%d,%d,%d", kind, &test.tokens, &test.depth,
                        &test.micro_batch, &test.cublas, &test.repetitions) != 6)
            throw std::runtime_error(std::string("malformed test ") + text);
        test.kind = kind;
        if (std::strstr(text, ",q8_0")) test.cache = GGML_TYPE_Q8_0;
        return test;
    }
};

class Sequence {
    std::unique_ptr<llama_context, decltype(&llama_free)> context{nullptr, llama_free};
    std::mt19937 random;
    int vocabulary;

  public:
    Sequence(llama_model *model, const Test &test)
        : vocabulary(llama_vocab_n_tokens(llama_model_get_vocab(model))) {
        llama_context_params params = llama_context_default_params();
        params.n_ctx = params.n_batch = test.depth + test.tokens;
        if (test.kind == "slots") {
            params.n_seq_max = test.tokens;
            params.n_ctx = test.tokens * (test.depth + 256);
        }
        params.n_ubatch = test.micro_batch;
        params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
        params.type_k = params.type_v = test.cache;
        if (ON_CPU) {
            params.n_threads = params.n_threads_batch = cpu_threads();
            params.n_seq_max += test.depth > 0;
            params.kv_unified = true;
        }
        context.reset(llama_init_from_model(model, params));
        if (!context) throw std::runtime_error("llama.cpp made no context");
    }

    std::vector<llama_token> draw(int count) {
        std::vector<llama_token> tokens(count);
        for (llama_token &token : tokens) token = random() % vocabulary;
        return tokens;
    }

    void truncate(int length) {
        // A recurrent state can only be cleared.
        for (llama_seq_id id = 0; id < llama_seq_id(llama_n_seq_max(context.get())); id++)
            if (!llama_memory_seq_rm(llama_get_memory(context.get()), id, length, -1))
                throw std::runtime_error("this model cannot take tokens back: use a depth of 0");
    }

    void fill(int depth, int slot) {
        const int own = ON_CPU ? std::min(depth, FILLER) : depth;
        append(draw(own).data(), own, false, slot);
        if (own == depth) return;
        const llama_seq_id spare = llama_n_seq_max(context.get()) - 1;
        std::vector<uint8_t> state(llama_state_seq_get_size(context.get(), slot));
        llama_state_seq_get_data(context.get(), state.data(), state.size(), slot);
        const llama_memory_t memory = llama_get_memory(context.get());
        for (int at = own; at < depth; at += own) {
            if (!llama_state_seq_set_data(context.get(), state.data(), state.size(), spare))
                throw std::runtime_error("llama.cpp cannot copy its cache");
            llama_memory_seq_add(memory, spare, -1, -1, at);
            llama_memory_seq_cp(memory, spare, slot, -1, -1);
            llama_memory_seq_rm(memory, spare, -1, -1);
        }
    }

    // Returns once the logits of the last token, or of all, are on the host.
    // The tokens go to sequence `first`, or with a `step` of one to a sequence each.
    void append(llama_token *tokens, int count, bool all_logits, int first = 0, int step = 0) {
        std::vector<int8_t> wanted(count, 1);
        std::vector<llama_seq_id> ids(count), counts(count, 1);
        std::vector<llama_seq_id *> lists(count);
        for (int at = 0; at < count; at++) *(lists[at] = &ids[at]) = first + at * step;
        llama_batch batch = llama_batch_get_one(tokens, count);
        batch.n_seq_id = counts.data(), batch.seq_id = lists.data();
        if (all_logits) batch.logits = wanted.data();
        if (llama_decode(context.get(), batch)) throw std::runtime_error("llama_decode failed");
        llama_synchronize(context.get());
    }

    llama_token likeliest() {
        const float *logits = llama_get_logits_ith(context.get(), -1);
        if (!std::all_of(logits, logits + vocabulary, [](float x) { return std::isfinite(x); }))
            throw std::runtime_error("the logits are not finite");
        return std::max_element(logits, logits + vocabulary) - logits;
    }
};

static double median(std::vector<double> times) {
    std::sort(times.begin(), times.end());
    return (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
}

static double fresh_ms(llama_model *model, const Test &test) {
    std::vector<double> times;
    for (int run = -1; run < test.repetitions; run++) {
        Sequence sequence(model, test);
        std::vector<llama_token> tokens = sequence.draw(test.tokens);
        const int64_t start = ggml_time_us();
        sequence.append(tokens.data(), test.tokens, false);
        if (run >= 0) times.push_back((ggml_time_us() - start) / 1e3);
        sequence.likeliest();
    }
    return median(times);
}

static double median_ms(llama_model *model, const Test &test) {
    force_cublas = test.cublas;
    if (test.kind == "fresh") return fresh_ms(model, test);
    Sequence sequence(model, test);
    const bool has_slots = test.kind == "slots";
    for (int slot = 0; slot < (has_slots ? test.tokens : 1) && test.depth > 0; slot++)
        sequence.fill(test.depth, slot);
    const int step = test.kind == "decode" ? 1 : test.tokens;
    std::vector<double> times;
    const int64_t awake = ggml_time_us() + WAKING_US;
    for (int run = -WARM_UP_RUNS; run < test.repetitions; run++) {
        std::vector<llama_token> tokens = sequence.draw(run < 0 ? step : test.tokens);
        sequence.truncate(test.depth);
        const int64_t start = ggml_time_us();
        for (size_t at = 0; at < tokens.size(); at += step)
            sequence.append(&tokens[at], step, test.kind == "verify" || has_slots, 0, has_slots);
        if (run >= 0) times.push_back((ggml_time_us() - start) / 1e3);
        if (run == -1 && ggml_time_us() < awake) run--;  // The last warm-up run repeats.
    }
    sequence.likeliest();
    return median(times);
}

static llama_token first_token(llama_model *model, const std::string &text) {
    std::vector<llama_token> tokens(text.size() + 2);
    const int count = llama_tokenize(llama_model_get_vocab(model), text.data(), text.size(),
                                     tokens.data(), tokens.size(), true, true);
    Sequence sequence(model, {"first", count + 1});
    sequence.append(tokens.data(), count, false);
    return sequence.likeliest();
}

// ggml's own loader binds eagerly, and this build leaves the other operations undefined.
static void *load_backend(const std::filesystem::path &path) {
    void *library = dlopen(path.c_str(), RTLD_LAZY);
    void *init = library ? dlsym(library, "ggml_backend_init") : nullptr;
    if (!init) throw std::runtime_error(dlerror());
    ggml_backend_register(reinterpret_cast<ggml_backend_reg_t (*)()>(init)());
    return library;
}

int main(int argc, char **argv) try {
    if (argc < 3) throw std::runtime_error("give a model and at least one test");
    llama_log_set(
        [](ggml_log_level level, const char *text, void *) {
            if (level == GGML_LOG_LEVEL_ERROR || std::getenv("VERBOSE")) std::fputs(text, stderr);
        },
        nullptr);
    const std::filesystem::path folder = std::filesystem::canonical("/proc/self/exe").parent_path();
    // With no driver the tests run on the CPU, which is enough to try a file.
    if (const char *plugin = std::getenv("GGML_BACKEND_PATH")) {
        if (!ggml_backend_load(plugin)) throw std::runtime_error("ggml did not take the backend");
    } else if (!HAS_BACKENDS && dlopen("libcuda.so.1", RTLD_NOW | RTLD_GLOBAL)) {
        cuda_library = load_backend(folder / "libggml-cuda.so");
        if (!llama_supports_gpu_offload()) throw std::runtime_error("ggml found no GPU");
    }
    if (!HAS_BACKENDS) load_backend(folder / "libggml-cpu.so");
    llama_backend_init();

    llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = -1;
    llama_model *model = llama_model_load_from_file(argv[1], params);
    if (!model) throw std::runtime_error("llama.cpp cannot load the model");
    for (const std::string test : std::vector(argv + 2, argv + argc)) {
        if (test.rfind("first,", 0) == 0)
            std::printf("%d\n", first_token(model, test.substr(6)));
        else
            std::printf("%.4f\n", median_ms(model, Test::parse(test.c_str())));
        std::fflush(stdout);
    }
    llama_model_free(model);
    return 0;
} catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
